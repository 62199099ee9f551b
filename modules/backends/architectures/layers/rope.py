"""RoPE, the rotary position embedding: its frequencies and scaling types. The attention kernels apply it."""

import math
from collections.abc import Mapping
from typing import Any, Final

import torch

from modules.kernels.plans import RoPE

_ROPE_TYPES: Final = ("default", "dynamic", "linear", "llama3", "yarn")  # dynamic changes only past the context
_YARN_TURNS: Final = (32, 1)  # beta_fast and beta_slow


def unsupported_reason(config: Any) -> str | None:
    """Return why the kernels cannot apply this config's RoPE, or None if they can."""
    parameters = config.rope_parameters
    if parameters["rope_type"] in _ROPE_TYPES and parameters.get("partial_rotary_factor", 1) == 1:
        return None
    return f"the tuned forward does not know this {parameters['rope_type']} RoPE"


def load_rope(config: Any, head_size: int) -> RoPE:
    parameters = config.rope_parameters
    frequencies = 1.0 / parameters["rope_theta"] ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size)
    if parameters["rope_type"] == "default":
        return RoPE(inverse_frequencies=frequencies.numpy(), scale=1.0)
    if parameters["rope_type"] == "gguf":
        return _scaled_as_in_ggml(frequencies, parameters)
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # slow, and only its own configs need it

    frequencies, scale = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config)
    return RoPE(inverse_frequencies=frequencies.numpy(), scale=scale)


def _scaled_as_in_ggml(frequencies: torch.Tensor, parameters: Mapping[str, Any]) -> RoPE:
    """Apply a GGUF file's scaling: Llama 3's factor for each frequency, and then linear or YaRN interpolation."""
    frequencies = frequencies / parameters.get("factors", 1.0)
    factor, scale, pairs = parameters["factor"], parameters["attention_factor"], len(frequencies)
    if not (context := parameters["yarn_context"]):
        return RoPE(inverse_frequencies=(frequencies / factor).numpy(), scale=scale)
    # YaRN keeps the pairs that turn often within the original context, interpolates the slow ones, and ramps between.
    fast, slow = (pairs * math.log(context / (turns * math.tau), parameters["rope_theta"]) for turns in _YARN_TURNS)
    low, high = max(math.floor(fast), 0), min(math.ceil(slow), 2 * pairs - 1)
    ramp = ((torch.arange(pairs) - low) / max(high - low, 0.001)).clamp(0, 1)
    scale *= 1 + 0.1 * math.log(max(factor, 1))
    return RoPE(inverse_frequencies=frequencies.lerp(frequencies / factor, ramp).numpy(), scale=scale)
