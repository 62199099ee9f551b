"""Llama 2 and 3, and SmolLM: full attention, with biases where the config asks."""

from typing import Final

from modules.backends.architectures.family import Family
from modules.backends.architectures.layers.attention import load_attention
from modules.backends.architectures.layers.mlp import load_mlp
from modules.backends.architectures.layers.reader import LayerReader
from modules.backends.architectures.layers.sublayer import DecoderLayer, pre_norm_layer
from modules.kernels.plans import Array


def _load_layer(reader: LayerReader[Array]) -> DecoderLayer[Array]:
    config = reader.config
    attention = load_attention(reader, bias=config.attention_bias)
    return pre_norm_layer(reader, attention, load_mlp(reader, bias=config.mlp_bias))


LLAMA: Final = Family(name="Llama", load_layer=_load_layer)
