"""Llama 2 and 3, and SmolLM: full attention, with biases where the config asks."""

from typing import Final

from modules.backends.architectures.decoder import DecoderLayer, Family
from modules.backends.architectures.layers.attention import load_attention
from modules.backends.architectures.layers.linear import LayerReader
from modules.backends.architectures.layers.mlp import load_mlp
from modules.kernels.plans import Array


def _load_layer(reader: LayerReader[Array]) -> DecoderLayer[Array]:
    config = reader.config
    return DecoderLayer(
        attention=load_attention(reader, qkv_bias=config.attention_bias, out_bias=config.attention_bias),
        mlp=load_mlp(reader, bias=config.mlp_bias),
    )


LLAMA: Final = Family(name="Llama", load_layer=_load_layer)
