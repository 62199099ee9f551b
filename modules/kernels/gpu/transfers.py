"""Asynchronous copies from the host to the GPU."""

import numpy as np
import torch

from modules.kernels.plans import HostArray


def staged(array: HostArray, device: torch.device) -> torch.Tensor:
    """Return the array in pinned memory. A copy from pageable memory would wait for all of the GPU's earlier work."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: HostArray, device: torch.device) -> torch.Tensor:
    return staged(array, device).to(device, non_blocking=True, copy=True)
