"""Multiply float32 activations by a weight matrix in any format."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final, Self

import numpy as np
import torch
from numba import prange
from numpy.typing import NDArray

from modules.kernels.checksums import load_arrays, save_arrays
from modules.kernels.cpu.arena import aligned_empty
from modules.kernels.cpu.compiling import THREAD_POOL, compiled
from modules.kernels.cpu.panel import TILE, multiply_panel
from modules.kernels.cpu.vectors import LANES, PANEL
from modules.kernels.formats.contract import Allocate, Floats, Panels, WeightFormat
from modules.kernels.formats.floats import FloatFormat
from modules.kernels.formats.quantised import QuantisedFormat
from modules.kernels.formats.registry import exact_format

_BLOCK_BYTES: Final = 192 * 1024  # inputs that stay in the level-2 cache while the panels stream past
PREFETCH_BYTES: Final = 4608 if LANES == 16 else 1536  # wider vectors consume weights faster, so prefetch further


class PanelMatrix:
    """A weight matrix as panels. A quantised one also has a scale for each column."""

    def __init__(self, format: WeightFormat, panels: Panels, rows: int, column_scales: Floats | None = None) -> None:
        self.format, self.panels, self.rows, self.column_scales = format, panels, rows, column_scales
        self.columns = panels.shape[1] if column_scales is None else len(column_scales)
        self._padded_rows = len(panels) * PANEL

    @classmethod
    def of(cls, parts: Sequence[torch.Tensor], allocate: Allocate | None = aligned_empty) -> Self:
        """Stack the parts by rows, exactly. Without `allocate`, a single part may be rewritten in place."""
        format = exact_format(parts)
        return cls(format, format.repack(parts, allocate), rows=sum(map(len, parts)))

    @classmethod
    def restore(cls, path: Path, format: QuantisedFormat, allocate: Allocate) -> Self:
        stored, rows, column_scales = load_arrays(path, 3)
        panels = allocate(stored.shape, stored.dtype)
        panels[:] = stored
        return cls(format, panels, rows=int(rows), column_scales=column_scales)

    def save(self, path: Path) -> None:
        save_arrays(path, [np.asarray(part) for part in (self.panels, self.rows, self.column_scales)])

    def quantised(self, format: QuantisedFormat, allocate: Allocate = aligned_empty) -> Self:
        assert isinstance(self.format, FloatFormat)
        panels, column_scales = format.repack(self.format, self.panels, allocate)
        return type(self)(format, panels, rows=self.rows, column_scales=column_scales)

    def multiply(self, inputs: Floats, onto: Floats | None = None) -> Floats:
        """Return `inputs @ weights.T`, added in place to `onto` if there is one."""
        if inputs.shape[1] != self.columns:
            raise ValueError(f"cannot multiply {inputs.shape[1]} inputs by weights that take {self.columns}")
        if onto is not None and onto.shape != (len(inputs), self._padded_rows):
            onto += self.multiply(inputs)
            return onto
        outputs = np.empty((len(inputs), self._padded_rows), np.float32) if onto is None else onto
        prepared = self.format.prepare_inputs(np.ascontiguousarray(inputs, np.float32), self.column_scales)
        with THREAD_POOL:
            _matmul(self.format, self.panels, prepared, outputs, onto is outputs)
        return outputs if self.rows == self._padded_rows else np.ascontiguousarray(outputs[:, : self.rows])

    def gather(self, rows: NDArray[np.int64]) -> Floats:
        if rows.size and not 0 <= rows.min() <= rows.max() < self.rows:
            raise IndexError(f"the table has rows from 0 to {self.rows - 1}")
        picked = self.format.dequantise(self.panels, self.column_scales, rows.ravel())
        return np.ascontiguousarray(picked).reshape(*rows.shape, self.columns)


@compiled(parallel=True)
def _matmul(format: Any, panels: Any, inputs: Any, outputs: Any, add: bool) -> None:
    (tokens, stride), width, (_, depth, step) = inputs.shape, outputs.shape[1], panels.shape
    block, ahead = max(_BLOCK_BYTES // (4 * stride * TILE), 4) * TILE, PREFETCH_BYTES // panels.itemsize
    for start in range(0, tokens, block):
        for index in prange(len(panels)):
            panel, source = (panels, np.int64(index) * depth * step, ahead), (inputs, start * stride, stride)
            target = (outputs, start * width + np.int64(index) * PANEL, width)
            multiply_panel(format, panel, source, target, min(block, tokens - start), depth, add)
