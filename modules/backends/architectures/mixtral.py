"""Mixtral: Mistral's attention, with experts."""

from typing import Final

from modules.backends.architectures.decoder import DecoderLayer, Family
from modules.backends.architectures.layers.attention import load_attention
from modules.backends.architectures.layers.experts import load_experts
from modules.backends.architectures.layers.linear import LayerReader
from modules.kernels.plans import Array


def _load_layer(reader: LayerReader[Array]) -> DecoderLayer[Array]:
    return DecoderLayer(
        attention=load_attention(reader, window=reader.config.sliding_window),
        mlp=load_experts(reader, inner=reader.config.intermediate_size),
    )


MIXTRAL: Final = Family(name="Mixtral", load_layer=_load_layer, config_keys=("router_jitter_noise",), has_experts=True)
