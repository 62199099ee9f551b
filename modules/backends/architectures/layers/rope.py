"""RoPE, the rotary position embedding: its frequencies and scaling types. The attention kernels apply it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Final

import numpy as np
import torch

from modules.backends.architectures.layers.attention import head_size
from modules.kernels.plans import RoPE

_ROPE_TYPES: Final = ("default", "dynamic", "linear", "llama3", "yarn")  # dynamic changes only past the context
_YARN_TURNS: Final = (32, 1)  # beta_fast and beta_slow


def unsupported_reason(config: Any) -> str | None:
    """Return why the kernels cannot apply this config's RoPE, or None if they can."""
    stated = config.rope_parameters
    for parameters in [stated] if "rope_type" in stated else stated.values():
        if parameters["rope_type"] not in _ROPE_TYPES or parameters.get("partial_rotary_factor", 1) != 1:
            return f"the tuned forward does not know this {parameters['rope_type']} RoPE"
    return None


def load_rope(config: Any, layer_type: str | None = None, score_scale: float | None = None) -> RoPE:
    """Return the RoPE of all layers, or of one type. It also applies a `score_scale` that is not the usual one."""
    parameters, size = config.rope_parameters[layer_type] if layer_type else config.rope_parameters, head_size(config)
    frequencies, scale = 1.0 / parameters["rope_theta"] ** (torch.arange(0, size, 2, dtype=torch.float32) / size), 1.0
    if parameters["rope_type"] == "gguf":
        frequencies, scale = _scaled_as_in_ggml(frequencies, parameters)
    elif parameters["rope_type"] != "default":
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # slow, and only its own configs need it

        frequencies, scale = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config, layer_type=layer_type)
    if score_scale:  # queries and keys both get the root, and the kernels divide by the root of the head size
        scale *= math.sqrt(score_scale * math.sqrt(size))
    return RoPE(inverse_frequencies=frequencies.numpy(), scale=scale)


def no_rope(config: Any) -> RoPE:
    """Return the RoPE that turns nothing."""
    return RoPE(inverse_frequencies=np.zeros(head_size(config) // 2, np.float32), scale=1.0)


def stacked(ropes: Sequence[RoPE]) -> RoPE:
    frequencies, scales = zip(*ropes, strict=True)
    return RoPE(inverse_frequencies=np.stack(frequencies), scale=np.array(scales, np.float32)[:, None, None])


def _scaled_as_in_ggml(frequencies: torch.Tensor, parameters: Mapping[str, Any]) -> tuple[torch.Tensor, float]:
    """Apply a GGUF file's scaling: Llama 3's factor for each frequency, and then linear or YaRN interpolation."""
    frequencies = frequencies / parameters.get("factors", 1.0)
    factor, scale, pairs = parameters["factor"], parameters["attention_factor"], len(frequencies)
    if not (context := parameters["yarn_context"]):
        return frequencies / factor, scale
    # YaRN keeps the pairs that turn often within the original context, interpolates the slow ones, and ramps between.
    fast, slow = (pairs * math.log(context / (turns * math.tau), parameters["rope_theta"]) for turns in _YARN_TURNS)
    low, high = max(math.floor(fast), 0), min(math.ceil(slow), 2 * pairs - 1)
    ramp = ((torch.arange(pairs) - low) / max(high - low, 0.001)).clamp(0, 1)
    scale *= 1 + 0.1 * math.log(max(factor, 1))
    return frequencies.lerp(frequencies / factor, ramp), scale
