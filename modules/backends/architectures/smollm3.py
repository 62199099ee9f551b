"""SmolLM3: Llama's layers, of which some have no RoPE."""

from typing import Final

from modules.backends.architectures.decoder import DecoderLayer, Family
from modules.backends.architectures.layers.attention import layer_window, load_attention
from modules.backends.architectures.layers.linear import LayerReader
from modules.backends.architectures.layers.mlp import load_mlp
from modules.backends.architectures.layers.rope import load_rope, no_rope
from modules.kernels.plans import Array


def _load_layer(reader: LayerReader[Array]) -> DecoderLayer[Array]:
    config, index = reader.config, reader.index
    bias, rope = config.attention_bias, 0 if config.no_rope_layers[index] else 1  # despite its name, 1 there is RoPE
    return DecoderLayer(
        attention=load_attention(reader, qkv_bias=bias, out_bias=bias, rope=rope, window=layer_window(config, index)),
        mlp=load_mlp(reader, bias=config.mlp_bias),
    )


SMOLLM3: Final = Family(
    name="SmolLM3",
    load_layer=_load_layer,
    config_keys=("no_rope_layer_interval", "no_rope_layers"),
    load_ropes=lambda config: [load_rope(config), no_rope(config)],
)
