"""Phi 3 and Phi 4: fused projections. Those with LongRoPE or partial RoPE take the general path."""

from typing import Final

from modules.backends.architectures.decoder import DecoderLayer, Family
from modules.backends.architectures.layers.attention import load_attention
from modules.backends.architectures.layers.linear import LayerReader
from modules.backends.architectures.layers.mlp import load_mlp
from modules.kernels.plans import Array


def _load_layer(reader: LayerReader[Array]) -> DecoderLayer[Array]:
    return DecoderLayer(
        attention=load_attention(reader, is_fused=True, window=reader.config.sliding_window),
        mlp=load_mlp(reader, is_fused=True),
    )


PHI3: Final = Family(name="Phi 3", load_layer=_load_layer, config_keys=("embd_pdrop", "resid_pdrop"))
