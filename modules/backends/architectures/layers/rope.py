"""RoPE, the rotary position embedding: its frequencies and scaling types. The attention kernels apply it."""

from typing import Any, Final

import torch

from modules.kernels.plans import RoPE

_ROPE_TYPES: Final = ("default", "dynamic", "linear", "llama3", "yarn")  # dynamic changes only past the context


def unsupported_reason(config: Any) -> str | None:
    """Return why the kernels cannot apply this config's RoPE, or None if they can."""
    parameters = config.rope_parameters
    if parameters["rope_type"] in _ROPE_TYPES and parameters.get("partial_rotary_factor", 1) == 1:
        return None
    return f"the tuned forward does not know this {parameters['rope_type']} RoPE"


def load_rope(config: Any, head_size: int) -> RoPE:
    rope_type, base = config.rope_parameters["rope_type"], config.rope_parameters["rope_theta"]
    if rope_type == "default":
        frequencies, scale = 1.0 / base ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size), 1.0
    else:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # slow, and an RWKV model needs none of it

        frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](config)
    return RoPE(inverse_frequencies=frequencies, scale=scale)
