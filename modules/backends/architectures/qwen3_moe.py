"""Qwen 3 with experts, which some layers may lack."""

from typing import Final

from modules.backends.architectures.decoder import DecoderLayer, Family
from modules.backends.architectures.layers.attention import load_attention
from modules.backends.architectures.layers.experts import load_experts
from modules.backends.architectures.layers.linear import LayerReader
from modules.backends.architectures.layers.mlp import load_mlp
from modules.kernels.plans import Array


def _load_layer(reader: LayerReader[Array]) -> DecoderLayer[Array]:
    config, bias = reader.config, reader.config.attention_bias
    is_dense = reader.index in config.mlp_only_layers or (reader.index + 1) % config.decoder_sparse_step
    return DecoderLayer(
        attention=load_attention(reader, qkv_bias=bias, out_bias=bias, qk_norm=True, window=config.sliding_window),
        mlp=load_mlp(reader)
        if is_dense
        else load_experts(reader, inner=config.moe_intermediate_size, renormalises=config.norm_topk_prob),
    )


QWEN3_MOE: Final = Family(
    name="Qwen 3 MoE",
    load_layer=_load_layer,
    config_keys=("decoder_sparse_step", "mlp_only_layers", "moe_intermediate_size", "norm_topk_prob", "num_experts"),
    has_experts=True,
)
