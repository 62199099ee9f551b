"""Memory that kernels read at full speed."""

from math import prod
from typing import Any, Final

import numpy as np
from numpy.typing import DTypeLike, NDArray

_CACHE_LINE: Final = 64
_SLAB: Final = 64 << 20


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Starts on a cache line, so that no vector load straddles two."""
    size = prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + _CACHE_LINE, np.uint8)
    return raw[-raw.ctypes.data % _CACHE_LINE :][:size].view(dtype).reshape(shape)


class Arena:
    """Cuts arrays from large ones. NumPy asks for huge pages only for those, and they are read faster."""

    def __init__(self) -> None:
        self._left = np.empty(0, np.uint8)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size = prod(shape) * np.dtype(dtype).itemsize
        if size > _SLAB // 2:
            return aligned_empty(shape, dtype)
        if size > len(self._left):
            self._left = aligned_empty((_SLAB,), np.uint8)
        taken, self._left = self._left[:size], self._left[size + -size % _CACHE_LINE :]
        return taken.view(dtype).reshape(shape)
