"""Granite, dense and with experts: Llama's layers, with a multiplier in four places."""

from typing import Final

from modules.backends.architectures.family import Family, Scales
from modules.backends.architectures.layers.attention import load_attention
from modules.backends.architectures.layers.experts import load_experts
from modules.backends.architectures.layers.mlp import load_mlp
from modules.backends.architectures.layers.reader import LayerReader
from modules.backends.architectures.layers.sublayer import DecoderLayer, pre_norm_layer
from modules.kernels.plans import Array


def _load_layer(reader: LayerReader[Array]) -> DecoderLayer[Array]:
    config = reader.config
    attention = load_attention(reader, bias=config.attention_bias, scale=config.attention_multiplier)
    if config.model_type == "granitemoe":
        return pre_norm_layer(reader, attention, load_experts(reader), config.residual_multiplier)
    return pre_norm_layer(reader, attention, load_mlp(reader, bias=config.mlp_bias), config.residual_multiplier)


GRANITE: Final = Family(
    name="Granite",
    load_layer=_load_layer,
    config_keys=("attention_multiplier", "embedding_multiplier", "logits_scaling", "residual_multiplier"),
    scales=lambda config: Scales(embedding=config.embedding_multiplier, logits=1 / config.logits_scaling),
)
GRANITE_MOE: Final = GRANITE._replace(name="Granite MoE")
