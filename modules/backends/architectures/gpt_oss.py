"""gpt-oss: attention sinks, a short window in every other layer, and experts in MXFP4 with biases."""

from typing import Any, Final

import torch
from gguf import GGMLQuantizationType

from modules.backends.architectures.family import Family
from modules.backends.architectures.layers.attention import load_attention
from modules.backends.architectures.layers.experts import STACKED, load_experts, read_projection
from modules.backends.architectures.layers.reader import LayerReader
from modules.backends.architectures.layers.sublayer import DecoderLayer, pre_norm_layer
from modules.kernels.formats.blocks import Blocks, Part, dense
from modules.kernels.layer_options import Glu
from modules.kernels.plans import Array
from modules.weights.layer_sizes import expert_sizes


def _read_projection(reader: LayerReader[Any], which: int, count: int, rows: int, columns: int) -> list[Part]:
    """Read transformers' layout, in which the rows of the gate and up projections alternate."""
    if f"{STACKED[which]}.weight" in reader:
        return read_projection(reader, which, count, rows, columns)
    name, parts = ("mlp.experts.down_proj", 1) if which == 2 else ("mlp.experts.gate_up_proj", 2)
    own = slice(which % 2, None, parts)
    if name in reader:
        return list(dense(reader.read(name, (count, columns, parts * rows))).mT[:, own])
    shape = (count, parts * rows, columns // 32)
    pairs = dense(reader.read(f"{name}_blocks", (*shape, 16)))[:, own]
    scales = dense(reader.read(f"{name}_scales", shape))[:, own]
    # Here a byte holds two neighbours, and in a GGUF block a value from each half.
    low, high = pairs[..., :8], pairs[..., 8:]
    levels = torch.stack([low & 15 | high << 4, low >> 4 | high & 240], dim=-1).flatten(-2)
    blocks = torch.cat([scales[..., None], levels], dim=-1)
    return [Blocks(GGMLQuantizationType.MXFP4, blocks.reshape(count * rows, -1).numpy())]


def _read_biases(reader: LayerReader[Any]) -> tuple[torch.Tensor, torch.Tensor]:
    width, (count, _, inner) = reader.config.hidden_size, expert_sizes(reader.config)
    if f"{STACKED[0]}.bias" in reader:
        gate, up = (reader.floats(f"{name}.bias", count, inner) for name in STACKED[:2])
        return torch.cat([gate, up], dim=1), reader.floats(f"{STACKED[2]}.bias", count, width)
    both = reader.floats("mlp.experts.gate_up_proj_bias", count, 2 * inner)
    return torch.cat([both[:, ::2], both[:, 1::2]], dim=1), reader.floats("mlp.experts.down_proj_bias", count, width)


def _load_layer(reader: LayerReader[Array]) -> DecoderLayer[Array]:
    config, ops = reader.config, reader.ops
    sinks = ops.array(reader.floats("self_attn.sinks", config.num_attention_heads))
    attention = load_attention(reader, bias=config.attention_bias, window=reader.window, sinks=sinks)
    mixture = load_experts(reader, Glu("clamped", config.swiglu_alpha, config.swiglu_limit), read=_read_projection)
    gate_up_bias, down_bias = map(ops.array, _read_biases(reader))
    experts = mixture.experts._replace(gate_up_bias=gate_up_bias, down_bias=down_bias)
    return pre_norm_layer(reader, attention, mixture._replace(experts=experts))


def _own_reason(config: Any) -> str | None:
    method = getattr(config, "quantization_config", {}).get("quant_method", "mxfp4")
    return None if method == "mxfp4" else f"the tuned forward does not know {method} weights"


GPT_OSS: Final = Family(
    name="gpt-oss",
    load_layer=_load_layer,
    config_keys=("quantization_config", "swiglu_alpha", "swiglu_limit"),
    own_reason=_own_reason,
)
