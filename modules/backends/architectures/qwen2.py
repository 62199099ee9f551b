"""Qwen 2 and 2.5: biases on Q, K and V, and a sliding window in some layers."""

from typing import Final

from modules.backends.architectures.family import Family
from modules.backends.architectures.layers.attention import load_attention
from modules.backends.architectures.layers.mlp import load_mlp
from modules.backends.architectures.layers.reader import LayerReader
from modules.backends.architectures.layers.sublayer import DecoderLayer, pre_norm_layer
from modules.kernels.plans import Array


def _load_layer(reader: LayerReader[Array]) -> DecoderLayer[Array]:
    attention = load_attention(reader, bias=True, out_bias=False, window=reader.window)
    return pre_norm_layer(reader, attention, load_mlp(reader))


QWEN2: Final = Family(name="Qwen 2", load_layer=_load_layer)
