"""Multiply float32 activations by a weight matrix: in its own type without rounding either, or quantised."""

from collections.abc import Callable, Sequence
from typing import Any, Final, Self

import numpy as np
import torch
from numba import prange
from numpy.typing import DTypeLike, NDArray

from modules.kernels.cpu.arena import aligned_empty
from modules.kernels.cpu.compiling import THREAD_POOL, compiled
from modules.kernels.cpu.panel import TILE, multiply_panel
from modules.kernels.cpu.vectors import HAS_FLOAT16, LANES, PANEL, widened
from modules.kernels.formats.quantised import GROUP, column_sizes, group_bytes, quantise, quantise_inputs, restore_rows

Floats = NDArray[np.float32]
Allocate = Callable[[tuple[int, ...], DTypeLike], NDArray[Any]]

# The integer type under which the kernels know each format.
CARRIERS: Final = {torch.bfloat16: torch.uint16} | ({torch.float16: torch.int16} if HAS_FLOAT16 else {})
_QUANTISED: Final = {8: np.int8, 4: np.uint8}
_BLOCK_BYTES: Final = 192 * 1024  # inputs that stay in the level-2 cache while the panels stream past
PREFETCH_BYTES: Final = 4608 if LANES == 16 else 1536  # wider processors get through them sooner


def carried(parts: Sequence[torch.Tensor]) -> list[NDArray[Any]]:
    """The same values in one type that the kernels read."""
    dtype = parts[0].dtype if all(part.dtype == parts[0].dtype in CARRIERS for part in parts) else torch.float32
    return [part.detach().to(dtype).contiguous().view(CARRIERS.get(dtype, dtype)).numpy() for part in parts]


class Matrix:
    """Weights as panels. If they are quantised, `bits` is 8 or 4, and `sizes` has a factor for each column."""

    def __init__(self, panels: NDArray[Any], rows: int, sizes: Floats | None = None) -> None:
        self.panels, self.rows, self.sizes = panels, rows, sizes
        self.columns = panels.shape[1] if sizes is None else len(sizes)
        self.bits = next((bits for bits, dtype in _QUANTISED.items() if panels.dtype == dtype), None)
        self._width = len(panels) * PANEL

    @classmethod
    def of(cls, parts: Sequence[torch.Tensor], allocate: Allocate | None = aligned_empty) -> Self:
        """Stacked by rows. Without `allocate`, it may rewrite a part whose memory could not be given back."""
        arrays = carried(parts)
        rows, columns = sum(map(len, arrays)), arrays[0].shape[1]
        if allocate is None and len(arrays) == 1 and rows % PANEL == 0:
            stacked = arrays[0]
        else:
            stacked = (allocate or aligned_empty)((rows + -rows % PANEL, columns), arrays[0].dtype)
            np.concatenate(arrays, out=stacked[:rows])
            stacked[rows:] = 0
        panels = stacked.reshape(-1, columns, PANEL)
        with THREAD_POOL:
            _transpose_panels(panels)
        return cls(panels, rows)

    def quantised(self, bits: int, allocate: Allocate = aligned_empty) -> Self:
        panels = allocate((len(self.panels), -(-self.columns // GROUP), group_bytes(bits)), np.uint8)
        sizes = column_sizes(self.panels)
        with THREAD_POOL:
            quantise(self.panels, sizes, bits, panels)
        return type(self)(panels.view(_QUANTISED[bits]), self.rows, sizes)

    def multiply(self, inputs: Floats, onto: Floats | None = None) -> Floats:
        """`inputs @ weights.T`, added in place to `onto` if there is one."""
        if inputs.shape[1] != self.columns:
            raise ValueError(f"cannot multiply {inputs.shape[1]} inputs by weights that take {self.columns}")
        if onto is not None and onto.shape != (len(inputs), self._width):
            onto += self.multiply(inputs)
            return onto
        outputs = np.empty((len(inputs), self._width), np.float32) if onto is None else onto
        inputs = np.ascontiguousarray(inputs, np.float32)
        if self.bits:
            inputs = quantise_inputs(inputs, self.sizes, self.bits)
        with THREAD_POOL:
            _multiply(self.panels, inputs, outputs, onto is outputs)
        return outputs if self.rows == self._width else np.ascontiguousarray(outputs[:, : self.rows])

    def gather(self, rows: NDArray[np.int64]) -> Floats:
        if rows.size and not 0 <= rows.min() <= rows.max() < self.rows:
            raise IndexError(f"the table has rows from 0 to {self.rows - 1}")
        picked: Floats
        if self.bits:
            picked = restore_rows(self.panels.view(np.uint8), self.bits, rows.ravel())[:, : self.columns] * self.sizes
        else:
            picked = _gather(self.panels, rows.ravel())
        return np.ascontiguousarray(picked).reshape(*rows.shape, self.columns)


@compiled(parallel=True)
def _multiply(panels: Any, inputs: Any, outputs: Any, add: bool) -> None:
    (tokens, stride), width, (_, depth, step) = inputs.shape, outputs.shape[1], panels.shape
    block, ahead = max(_BLOCK_BYTES // (4 * stride * TILE), 4) * TILE, PREFETCH_BYTES // panels.itemsize
    for start in range(0, tokens, block):
        for index in prange(len(panels)):
            panel = (panels, np.int64(index) * depth * step, ahead)
            target = (outputs, start * width + np.int64(index) * PANEL, width)
            multiply_panel(panel, (inputs, start * stride, stride), target, min(block, tokens - start), depth, add)


@compiled()
def _gather(panels: Any, rows: Any) -> Any:
    out = np.empty((len(rows), panels.shape[1]), np.float32)
    for index, row in enumerate(rows):
        for column in range(panels.shape[1]):
            out[index, column] = widened(panels[row // PANEL, column, row % PANEL])
    return out


@compiled(parallel=True)
def _transpose_panels(panels: Any) -> None:
    for index in prange(len(panels)):
        panel = panels[index]
        rows = panel.copy().reshape(PANEL, -1)
        for column in range(len(panel)):
            for row in range(PANEL):
                panel[column, row] = rows[row, column]
