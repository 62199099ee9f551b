"""Gemma 2 and 3: norms on both sides of each block, GeGLU, and a sliding window in some layers."""

from typing import Final

from modules.backends.architectures.family import GELU, Family, Scales
from modules.backends.architectures.layers.attention import load_attention
from modules.backends.architectures.layers.mlp import GEGLU, load_mlp
from modules.backends.architectures.layers.reader import LayerReader
from modules.backends.architectures.layers.sublayer import (
    DecoderLayer,
    sandwich_layer,
)
from modules.kernels.plans import Array


def _load_layer(reader: LayerReader[Array]) -> DecoderLayer[Array]:
    config, is_second = reader.config, reader.config.model_type == "gemma2"
    attention = load_attention(
        reader,
        bias=config.attention_bias,
        qk_norm=not is_second,
        window=reader.window,
        scale=config.query_pre_attn_scalar**-0.5,
        softcap=(config.attn_logit_softcapping or 0) if is_second else 0,
    )
    return sandwich_layer(reader, attention, load_mlp(reader, GEGLU))


_KEYS: Final = ("final_logit_softcapping", "hidden_activation", "query_pre_attn_scalar")
GEMMA2: Final = Family(
    name="Gemma 2",
    load_layer=_load_layer,
    config_keys=(*_KEYS, "attn_logit_softcapping"),
    scales=lambda config: Scales(embedding=config.hidden_size**0.5, softcap=config.final_logit_softcapping),
    norm_offset=1,
    activation=GELU,
)
GEMMA3: Final = GEMMA2._replace(
    name="Gemma 3", config_keys=(*_KEYS, "_sliding_window_pattern", "rope_local_base_freq", "sliding_window_pattern")
)
