"""RoPE, the rotary position embedding: its frequencies and scaling types. The attention kernels apply it."""

import math
from collections.abc import Mapping
from typing import Any, Final

import numpy as np
import torch

from modules.kernels.plans import RoPE

# "dynamic" changes only past the context.
_ROPE_TYPES: Final = ("default", "dynamic", "linear", "llama3", "longrope", "proportional", "yarn")
_YARN_TURNS: Final = (32, 1)  # beta_fast and beta_slow
NO_ROPE: Final = RoPE(np.empty(0, np.float32))


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def all_parameters(config: Any) -> list[Mapping[str, Any]]:
    """Return the parameters of a config's RoPE, or of each of its layer types'."""
    stated = getattr(config, "rope_parameters", None) or {}
    return [stated] if "rope_type" in stated else [each for each in stated.values() if isinstance(each, Mapping)]


def unsupported_reason(config: Any, may_be_partial: bool) -> str | None:
    """Return why the kernels cannot apply this config's RoPE, or None if they can."""
    for parameters in all_parameters(config):
        kind, is_partial = parameters["rope_type"], parameters.get("partial_rotary_factor", 1) != 1
        if kind not in _ROPE_TYPES or (is_partial and not may_be_partial and kind != "proportional"):
            return f"the tuned forward does not know this {kind} RoPE"
    return None


def stretched_context(config: Any, stated: int) -> int:
    """Return the context, which YaRN lengthens even where a config's `max_position_embeddings` was left as it was."""
    yarns = (each for each in all_parameters(config) if each.get("yarn") or each.get("rope_type") == "yarn")
    return max([stated, *(int((each["factor"] or 1) * each["original_max_position_embeddings"]) for each in yarns)])


def load_rope(config: Any, layer_type: str) -> RoPE:
    own_type = layer_type if layer_type in config.rope_parameters else None
    parameters = config.rope_parameters[own_type] if own_type else config.rope_parameters
    size = int(head_size(config) * parameters.get("partial_rotary_factor", 1))
    plain = 1.0 / parameters["rope_theta"] ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    kind, context = parameters["rope_type"], parameters.get("original_max_position_embeddings", 1)
    frequencies, scale, long = plain, 1.0, None
    if kind == "gguf":
        frequencies, scale = _scaled_as_in_ggml(plain / parameters.get("factors", 1.0), parameters)
        if "long_factors" in parameters:
            long = _scaled_as_in_ggml(plain / parameters["long_factors"], parameters)[0].numpy()
    elif kind != "default":
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # slow, and only its own configs need it

        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=own_type)
        if kind == "longrope":
            long = ROPE_INIT_FUNCTIONS[kind](config, seq_len=context + 1, layer_type=own_type)[0].numpy()
    return RoPE(frequencies.numpy(), scale=scale, long_frequencies=long, original_context=context)


def _scaled_as_in_ggml(frequencies: torch.Tensor, parameters: Mapping[str, Any]) -> tuple[torch.Tensor, float]:
    """Apply a GGUF file's linear or YaRN interpolation."""
    factor, scale, pairs = parameters["factor"], parameters["attention_factor"], len(frequencies)
    if not parameters["yarn"]:
        return frequencies / factor, scale
    # YaRN keeps the pairs that turn often within the original context, interpolates the slow ones, and ramps between.
    context = parameters["original_max_position_embeddings"]
    fast, slow = (pairs * math.log(context / (turns * math.tau), parameters["rope_theta"]) for turns in _YARN_TURNS)
    if parameters["truncate"]:
        fast, slow = math.floor(fast), math.ceil(slow)
    low, high = max(fast, 0), min(slow, 2 * pairs - 1)
    ramp = ((torch.arange(pairs) - low) / max(high - low, 0.001)).clamp(0, 1)
    growth = 0.1 * math.log(max(factor, 1))
    return frequencies.lerp(frequencies / factor, ramp), scale * (1 + growth) / (
        1 + growth * parameters["mscale_all_dim"]
    )
