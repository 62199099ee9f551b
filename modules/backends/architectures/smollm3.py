"""SmolLM3: Llama's layers, of which some have no RoPE."""

from typing import Final

from modules.backends.architectures.family import Family
from modules.backends.architectures.layers.attention import load_attention
from modules.backends.architectures.layers.mlp import load_mlp
from modules.backends.architectures.layers.reader import LayerReader
from modules.backends.architectures.layers.rope import NO_ROPE
from modules.backends.architectures.layers.sublayer import DecoderLayer, pre_norm_layer
from modules.kernels.plans import Array


def _load_layer(reader: LayerReader[Array]) -> DecoderLayer[Array]:
    config = reader.config
    rope = None if config.no_rope_layers[reader.index] else NO_ROPE  # despite its name, 1 there is RoPE
    attention = load_attention(reader, bias=config.attention_bias, rope=rope, window=reader.window)
    return pre_norm_layer(reader, attention, load_mlp(reader, bias=config.mlp_bias))


SMOLLM3: Final = Family(
    name="SmolLM3", load_layer=_load_layer, config_keys=("no_rope_layer_interval", "no_rope_layers")
)
