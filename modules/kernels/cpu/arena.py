"""Aligned allocation, and an arena for weights."""

from math import prod
from typing import Any, Final

import numpy as np
from numpy.typing import DTypeLike, NDArray

CACHE_LINE: Final = 64
_SLAB: Final = 64 << 20


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Allocate an array that starts on a cache line, so that no vector load straddles two."""
    size = prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + CACHE_LINE, np.uint8)
    return raw[-raw.ctypes.data % CACHE_LINE :][:size].view(dtype).reshape(shape)


class Arena:
    """Allocates from large slabs, because NumPy asks for huge pages only for large arrays, and those read faster."""

    def __init__(self) -> None:
        self._left = np.empty(0, np.uint8)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size = prod(shape) * np.dtype(dtype).itemsize
        if size > _SLAB // 2:
            return aligned_empty(shape, dtype)
        if size > len(self._left):
            self._left = aligned_empty((_SLAB,), np.uint8)
        taken, self._left = self._left[:size], self._left[size + -size % CACHE_LINE :]
        return taken.view(dtype).reshape(shape)
