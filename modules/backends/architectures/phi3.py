"""Phi 3 and Phi 4: fused projections, and in some LongRoPE over a part of each head."""

from typing import Final

from modules.backends.architectures.family import Family
from modules.backends.architectures.layers.attention import load_attention, qkv_projections
from modules.backends.architectures.layers.mlp import load_mlp
from modules.backends.architectures.layers.reader import LayerReader, Projection
from modules.backends.architectures.layers.sublayer import DecoderLayer, pre_norm_layer
from modules.kernels.plans import Array


def _load_layer(reader: LayerReader[Array]) -> DecoderLayer[Array]:
    qkv = Projection("self_attn.qkv_proj", sum(each.rows for each in qkv_projections(reader.config)))
    attention = load_attention(reader, projections=[qkv], window=reader.config.sliding_window)
    return pre_norm_layer(reader, attention, load_mlp(reader))


PHI3: Final = Family(
    name="Phi 3", load_layer=_load_layer, config_keys=("embd_pdrop", "resid_pdrop"), has_partial_rope=True
)
