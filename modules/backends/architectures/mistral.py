"""Mistral: one sliding window for all layers, if it has any."""

from typing import Final

from modules.backends.architectures.decoder import DecoderLayer, Family
from modules.backends.architectures.layers.attention import load_attention
from modules.backends.architectures.layers.linear import LayerReader
from modules.backends.architectures.layers.mlp import load_mlp
from modules.kernels.plans import Array


def _load_layer(reader: LayerReader[Array]) -> DecoderLayer[Array]:
    return DecoderLayer(attention=load_attention(reader, window=reader.config.sliding_window), mlp=load_mlp(reader))


MISTRAL: Final = Family(name="Mistral", load_layer=_load_layer)
