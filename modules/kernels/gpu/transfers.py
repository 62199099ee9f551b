"""Arrays to the GPU, without waiting for it."""

from typing import Any

import numpy as np
import torch


def staged(array: Any, device: torch.device) -> torch.Tensor:
    """A copy from ordinary memory would wait until the GPU has finished all earlier work."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: Any, device: torch.device) -> torch.Tensor:
    return staged(array, device).to(device, non_blocking=True, copy=True)
