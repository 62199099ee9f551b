"""Gemma 3: norms on both sides of each sublayer, GeGLU, and a sliding window with its own RoPE in most layers."""

from typing import Final

from modules.backends.architectures.decoder import DecoderLayer, Family, Scales
from modules.backends.architectures.layers.attention import layer_window, load_attention
from modules.backends.architectures.layers.linear import LayerReader
from modules.backends.architectures.layers.mlp import load_mlp
from modules.backends.architectures.layers.residual import load_residual
from modules.backends.architectures.layers.rope import load_rope
from modules.kernels.plans import Array

_LAYER_TYPES: Final = ("full_attention", "sliding_attention")


def _load_layer(reader: LayerReader[Array]) -> DecoderLayer[Array]:
    config, index = reader.config, reader.index
    attention = load_attention(
        reader,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        qk_norm=True,
        rope=_LAYER_TYPES.index(config.layer_types[index]),
        window=layer_window(config, index),
        residual=load_residual(reader, "post_attention_layernorm"),
    )
    residual = load_residual(reader, "post_feedforward_layernorm")
    return DecoderLayer(attention, load_mlp(reader, is_gelu=True, norm="pre_feedforward_layernorm", residual=residual))


GEMMA3: Final = Family(
    name="Gemma 3",
    load_layer=_load_layer,
    config_keys=(
        "_sliding_window_pattern",
        "hidden_activation",
        "query_pre_attn_scalar",
        "rope_local_base_freq",
        "sliding_window_pattern",
    ),
    load_ropes=lambda config: [load_rope(config, kind, config.query_pre_attn_scalar**-0.5) for kind in _LAYER_TYPES],
    scales=lambda config: Scales(embedding=config.hidden_size**0.5),
    norm_offset=1,
    activation=("hidden_activation", "gelu_pytorch_tanh"),
)
