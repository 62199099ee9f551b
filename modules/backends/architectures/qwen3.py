"""Qwen 3: QK norms, and a sliding window in some layers."""

from typing import Final

from modules.backends.architectures.decoder import DecoderLayer, Family
from modules.backends.architectures.layers.attention import layer_window, load_attention
from modules.backends.architectures.layers.linear import LayerReader
from modules.backends.architectures.layers.mlp import load_mlp
from modules.kernels.plans import Array


def _load_layer(reader: LayerReader[Array]) -> DecoderLayer[Array]:
    bias, window = reader.config.attention_bias, layer_window(reader.config, reader.index)
    return DecoderLayer(
        attention=load_attention(reader, qkv_bias=bias, out_bias=bias, qk_norm=True, window=window),
        mlp=load_mlp(reader),
    )


QWEN3: Final = Family(name="Qwen 3", load_layer=_load_layer)
