"""A matrix as a GGUF file stores it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

_ROWS_AT_ONCE: Final = 1024  # so that a large table is never whole in float32 beside its result


@dataclass(frozen=True)
class Blocks:
    """Rows of quantised blocks."""

    type: GGMLQuantizationType
    data: NDArray[np.uint8]
    """[row, bytes], contiguous."""

    def __len__(self) -> int:
        return len(self.data)

    @property
    def shape(self) -> tuple[int, int]:
        columns, size = gguf.GGML_QUANT_SIZES[self.type]
        return len(self.data), self.data.shape[1] // size * columns

    def dequantise(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return in_runs(self.shape, dtype, lambda rows: gguf.dequantize(self.data[rows], self.type))


def in_runs(shape: tuple[int, int], dtype: torch.dtype, read: Callable[[slice], NDArray[np.float32]]) -> torch.Tensor:
    """Return the matrix whose rows `read` dequantises, a run at a time."""
    values = torch.empty(shape, dtype=dtype)
    for first in range(0, len(values), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        values[rows] = torch.from_numpy(read(rows))
    return values


Part = torch.Tensor | Blocks
"""Some rows of a matrix, as a checkpoint gives them."""


def dense(part: Part) -> torch.Tensor:
    return part.dequantise() if isinstance(part, Blocks) else part


def take_rows(part: Part, rows: slice | NDArray[np.int64]) -> Part:
    return Blocks(part.type, np.ascontiguousarray(part.data[rows])) if isinstance(part, Blocks) else part[rows]
