"""Granite, dense and with experts: Llama's layers, with a multiplier in four places."""

from typing import Final

from modules.backends.architectures.decoder import DecoderLayer, Family, Scales
from modules.backends.architectures.layers.attention import load_attention
from modules.backends.architectures.layers.experts import load_experts
from modules.backends.architectures.layers.linear import LayerReader
from modules.backends.architectures.layers.mlp import load_mlp
from modules.backends.architectures.layers.residual import load_residual
from modules.backends.architectures.layers.rope import load_rope
from modules.kernels.plans import Array


def _load_layer(reader: LayerReader[Array]) -> DecoderLayer[Array]:
    config = reader.config
    bias, residual = config.attention_bias, load_residual(reader, scale=config.residual_multiplier)
    return DecoderLayer(
        attention=load_attention(reader, qkv_bias=bias, out_bias=bias, residual=residual),
        mlp=load_experts(reader, inner=config.intermediate_size, residual=residual)
        if config.model_type == "granitemoe"
        else load_mlp(reader, bias=config.mlp_bias, residual=residual),
    )


GRANITE: Final = Family(
    name="Granite",
    load_layer=_load_layer,
    config_keys=("attention_multiplier", "embedding_multiplier", "logits_scaling", "residual_multiplier"),
    load_ropes=lambda config: [load_rope(config, score_scale=config.attention_multiplier)],
    scales=lambda config: Scales(embedding=config.embedding_multiplier, logits=1 / config.logits_scaling),
)
GRANITE_MOE: Final = GRANITE._replace(name="Granite MoE", has_experts=True)
