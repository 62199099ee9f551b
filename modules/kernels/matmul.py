"""Multiply float32 activations by a weight matrix in its own type, without rounding either."""

from collections.abc import Sequence
from math import prod
from typing import Any, Final

import numpy as np
import torch
from numba import prange
from numpy.typing import DTypeLike, NDArray

from modules.kernels.compiling import THREAD_POOL, compiled
from modules.kernels.panel import PANEL, TILE, WIDENS_FLOAT16, multiply_panel

Floats = NDArray[np.float32]

# The integer type under which the kernel knows each 16-bit format.
CARRIERS: Final = {torch.bfloat16: torch.uint16} | ({torch.float16: torch.int16} if WIDENS_FLOAT16 else {})
_BLOCK_BYTES: Final = 192 * 1024  # inputs that stay in the level-2 cache while the panels stream past
_PREFETCH: Final = 1024
_CACHE_LINE: Final = 64


class Matrix:
    """Weights stacked by rows, stored as panels."""

    def __init__(self, parts: Sequence[torch.Tensor], in_place: bool = False) -> None:
        """`in_place` may rewrite a single part where it lies, for when its memory cannot be given back."""
        self.rows, self.columns = sum(map(len, parts)), parts[0].shape[1]
        one_type = len({part.dtype for part in parts}) == 1
        self._dtype = parts[0].dtype if one_type and parts[0].dtype in CARRIERS else torch.float32
        carrier = CARRIERS.get(self._dtype, torch.float32)
        arrays = [part.detach().to(self._dtype).contiguous().view(carrier).numpy() for part in parts]
        if in_place and len(parts) == 1 and self.rows % PANEL == 0:
            stacked = arrays[0]
        else:
            stacked = aligned_empty((self.rows + -self.rows % PANEL, self.columns), arrays[0].dtype)
            np.concatenate(arrays, out=stacked[: self.rows])
            stacked[self.rows :] = 0
        self.panels = stacked.reshape(-1, self.columns, PANEL)
        with THREAD_POOL:
            _transpose_panels(self.panels)

    def multiply(self, inputs: Floats) -> Floats:
        """`inputs @ weights.T`"""
        if inputs.shape[1] != self.columns:
            raise ValueError(f"cannot multiply {inputs.shape[1]} inputs by weights that take {self.columns}")
        outputs = np.empty((len(inputs), len(self.panels) * PANEL), np.float32)
        with THREAD_POOL:
            _multiply(self.panels, np.ascontiguousarray(inputs, np.float32), outputs)
        return np.ascontiguousarray(outputs[:, : self.rows]) if self.rows % PANEL else outputs

    def gather(self, rows: NDArray[np.int64]) -> Floats:
        picked = np.ascontiguousarray(self.panels[rows // PANEL, :, rows % PANEL])
        return torch.from_numpy(picked).view(self._dtype).float().numpy()


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Starts on a cache line, so that no vector load straddles two."""
    size = prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + _CACHE_LINE, np.uint8)
    return raw[-raw.ctypes.data % _CACHE_LINE :][:size].view(dtype).reshape(shape)


@compiled(parallel=True)
def _multiply(panels: Any, inputs: Any, outputs: Any) -> None:
    (tokens, depth), width = inputs.shape, outputs.shape[1]
    block = max(_BLOCK_BYTES // (4 * depth * TILE), 4) * TILE
    for start in range(0, tokens, block):
        for index in prange(len(panels)):
            column = np.int64(index) * PANEL
            panel, target = (panels, column * depth, _PREFETCH), (outputs, start * width + column, width)
            multiply_panel(panel, (inputs, start * depth, depth), target, min(block, tokens - start), depth, False)


@compiled(parallel=True)
def _transpose_panels(panels: Any) -> None:
    for index in prange(len(panels)):
        panel = panels[index]
        rows = panel.copy().reshape(PANEL, -1)
        for column in range(len(panel)):
            for row in range(PANEL):
                panel[column, row] = rows[row, column]
