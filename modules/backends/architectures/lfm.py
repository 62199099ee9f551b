"""LFM2 and LFM3: a gated short convolution in most layers. LFM3 adds windows, a gate on each head, and more norms."""

from typing import Any, Final

from modules.backends.architectures.family import Family
from modules.backends.architectures.layers.attention import load_attention
from modules.backends.architectures.layers.mlp import load_mlp
from modules.backends.architectures.layers.reader import LayerReader, Projection
from modules.backends.architectures.layers.short_conv import load_gated_conv
from modules.backends.architectures.layers.sublayer import (
    Block,
    DecoderLayer,
    load_sublayer,
)
from modules.kernels.plans import Array


def _load_mixer(reader: LayerReader[Array]) -> Block[Array]:
    config = reader.config
    if reader.layer_type == "conv":
        return load_gated_conv(reader)
    if config.model_type == "lfm2":
        return load_attention(reader, qk_norm=True)
    gate = Projection("self_attn.g_proj", config.num_attention_heads) if config.use_attention_gate else None
    return load_attention(reader, qk_norm=True, window=reader.window, gate=gate)


def _inner_size(config: Any) -> int:
    inner: int = config.intermediate_size
    if getattr(config, "block_auto_adjust_ff_dim", False) and config.model_type == "lfm2":
        inner = int(2 * inner / 3)
        if config.block_ffn_dim_multiplier is not None:
            inner = int(config.block_ffn_dim_multiplier * inner)
            inner += -inner % config.block_multiple_of
    return inner


def _load_layer(reader: LayerReader[Array]) -> DecoderLayer[Array]:
    config, mixer = reader.config, _load_mixer(reader)
    mlp = load_mlp(reader, inner=_inner_size(config))
    has_post_norms = config.model_type == "lfm3" and config.use_sandwich_norm
    return DecoderLayer(
        mixer=load_sublayer(reader, mixer, "input_layernorm", "post_operator_norm" if has_post_norms else None),
        rest=(load_sublayer(reader, mlp, "ffn_norm", "post_ffn_norm" if has_post_norms else None),),
    )


LFM2: Final = Family(
    name="LFM2",
    load_layer=_load_layer,
    config_keys=tuple(
        """block_auto_adjust_ff_dim block_ff_dim block_ffn_dim_multiplier block_multiple_of conv_L_cache full_attn_idxs
        norm_eps tie_embedding use_attention_gate use_sandwich_norm""".split()  # noqa: SIM905
    ),
    renamed={
        ".embedding_norm.": ".norm.",
        ".operator_norm.": ".input_layernorm.",
        ".self_attn.out_proj.": ".self_attn.o_proj.",
        ".self_attn.gate_proj.": ".self_attn.g_proj.",
        ".q_layernorm.": ".q_norm.",
        ".k_layernorm.": ".k_norm.",
        ".feed_forward.w1.": ".mlp.gate_proj.",
        ".feed_forward.w3.": ".mlp.up_proj.",
        ".feed_forward.w2.": ".mlp.down_proj.",
    },
    own_reason=lambda config: (
        "the tuned forward does not know its biases" if getattr(config, "attention_bias", False) else None
    ),
)
LFM3: Final = LFM2._replace(name="LFM3")
