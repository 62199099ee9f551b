"""Qwen 2 and 2.5: biases on Q, K and V, and a sliding window in some layers."""

from typing import Final

from modules.backends.architectures.decoder import DecoderLayer, Family
from modules.backends.architectures.layers.attention import layer_window, load_attention
from modules.backends.architectures.layers.linear import LayerReader
from modules.backends.architectures.layers.mlp import load_mlp
from modules.kernels.plans import Array


def _load_layer(reader: LayerReader[Array]) -> DecoderLayer[Array]:
    window = layer_window(reader.config, reader.index)
    return DecoderLayer(attention=load_attention(reader, qkv_bias=True, window=window), mlp=load_mlp(reader))


QWEN2: Final = Family(name="Qwen 2", load_layer=_load_layer)
