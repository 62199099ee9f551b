"""Asynchronous copies from the host to the GPU."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Final

import numpy as np
import torch

from modules.kernels.plans import HostArray

_ALIGNMENT: Final = 16  # Triton compiles another kernel for a pointer with less


class Staging:
    """Device tensors for arrays of fixed shapes, which one copy from pinned memory fills."""

    def __init__(self, arrays: Sequence[HostArray], device: torch.device) -> None:
        starts = [0, *accumulate(-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays)]
        # A copy from pageable memory would wait for all of the GPU's earlier work.
        self._host = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._device = torch.empty_like(self._host, device=device)
        self._views, self.tensors = [], []
        for start, array in zip(starts, arrays, strict=False):
            self._views.append(np.ndarray(array.shape, array.dtype, self._host.numpy(), start))
            dtype = getattr(torch, array.dtype.name)
            self.tensors.append(self._device[start : start + array.nbytes].view(dtype).view(array.shape))
        self.fill(arrays)

    def fill(self, arrays: Sequence[HostArray]) -> None:
        """Start to copy the arrays. The copy before this one must have finished."""
        for view, array in zip(self._views, arrays, strict=True):
            view[...] = array
        self._device.copy_(self._host, non_blocking=True)
