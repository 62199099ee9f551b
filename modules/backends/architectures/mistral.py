"""Mistral, Mixtral and Mistral 3: one sliding window for all layers, if they have any."""

from typing import Final

from modules.backends.architectures.family import Family
from modules.backends.architectures.layers.attention import load_attention
from modules.backends.architectures.layers.experts import load_experts
from modules.backends.architectures.layers.mlp import load_mlp
from modules.backends.architectures.layers.reader import LayerReader
from modules.backends.architectures.layers.rope import load_rope
from modules.backends.architectures.layers.sublayer import DecoderLayer, pre_norm_layer
from modules.kernels.plans import Array


def _load_layer(reader: LayerReader[Array]) -> DecoderLayer[Array]:
    config, rope = reader.config, load_rope(reader.config, reader.layer_type)
    if config.model_type == "ministral3":
        rope = rope._replace(query_growth=config.rope_parameters["llama_4_scaling_beta"])
    attention = load_attention(reader, rope=rope, window=config.sliding_window)
    return pre_norm_layer(
        reader, attention, load_experts(reader) if config.model_type == "mixtral" else load_mlp(reader)
    )


MISTRAL: Final = Family(name="Mistral", load_layer=_load_layer)
MISTRAL3: Final = MISTRAL._replace(name="Mistral 3")
MIXTRAL: Final = MISTRAL._replace(name="Mixtral", config_keys=("router_jitter_noise",))
