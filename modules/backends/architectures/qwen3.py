"""Qwen 3: QK norms. The dense ones may have a sliding window in some layers, and the others experts."""

from typing import Final

from modules.backends.architectures.family import Family
from modules.backends.architectures.layers.attention import load_attention
from modules.backends.architectures.layers.experts import load_experts
from modules.backends.architectures.layers.mlp import load_mlp
from modules.backends.architectures.layers.reader import LayerReader
from modules.backends.architectures.layers.sublayer import DecoderLayer, pre_norm_layer
from modules.kernels.plans import Array


def _load_layer(reader: LayerReader[Array]) -> DecoderLayer[Array]:
    attention = load_attention(reader, bias=reader.config.attention_bias, qk_norm=True, window=reader.window)
    return pre_norm_layer(reader, attention, load_mlp(reader))


def _load_moe_layer(reader: LayerReader[Array]) -> DecoderLayer[Array]:
    config = reader.config
    attention = load_attention(reader, bias=config.attention_bias, qk_norm=True, window=config.sliding_window)
    if reader.index in config.mlp_only_layers or (reader.index + 1) % config.decoder_sparse_step:
        return pre_norm_layer(reader, attention, load_mlp(reader))
    return pre_norm_layer(reader, attention, load_experts(reader, renormalises=config.norm_topk_prob))


QWEN3: Final = Family(name="Qwen 3", load_layer=_load_layer)
QWEN3_MOE: Final = Family(
    name="Qwen 3 MoE",
    load_layer=_load_moe_layer,
    config_keys=("decoder_sparse_step", "mlp_only_layers", "norm_topk_prob"),
)
