"""Multiply float32 activations by a weight matrix in any format."""

from collections.abc import Sequence
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, Final, Self

import numpy as np
import torch
from numpy.typing import NDArray

from modules.kernels.checksums import load_arrays, save_arrays
from modules.kernels.cpu import rows as row_ops
from modules.kernels.cpu.arena import aligned_empty
from modules.kernels.cpu.compiling import compiled
from modules.kernels.cpu.panel import TILE, multiply_panel
from modules.kernels.cpu.steps import step
from modules.kernels.cpu.tape import EAGER, Stream
from modules.kernels.cpu.vectors import LANES, PANEL
from modules.kernels.formats.blocks import Blocks, Part, in_runs
from modules.kernels.formats.contract import Allocate, Floats, Panels, WeightFormat
from modules.kernels.formats.floats import FloatFormat
from modules.kernels.formats.int8 import INT8
from modules.kernels.formats.quantised import QuantisedFormat
from modules.kernels.formats.registry import BLOCK_FORMATS, exact_format

_BLOCK_BYTES: Final = 192 * 1024  # inputs that stay in the level-2 cache while the panels stream past
_TASK_BYTES: Final = 64 * 1024  # of weights at least, so that taking a task costs little beside it
_MOST_TASKS: Final = 128  # for a block of tokens
PREFETCH_BYTES: Final = 8192 if LANES == 16 else 4608  # wider vectors consume weights faster, so prefetch further


class CpuMatrix:
    """Weights that activations can be multiplied by, at once or on a tape."""

    rows: int
    columns: int

    def multiply(self, inputs: Floats, onto: Floats | None = None, stream: Stream = EAGER) -> Floats:
        """Return `inputs @ weights.T`, added in place to `onto` if there is one."""
        if inputs.shape[1] != self.columns:
            raise ValueError(f"cannot multiply {inputs.shape[1]} inputs by weights that take {self.columns}")
        outputs = stream.empty((len(inputs), self.rows)) if onto is None else onto
        self.multiply_into(stream, row_ops.contiguous(stream, inputs), outputs, 0, onto is outputs)
        return outputs

    def multiply_into(self, stream: Stream, inputs: Floats, outputs: Floats, first: int, add: bool) -> None:
        """Write the result to the columns of `outputs` from `first` on, or add it to them."""
        raise NotImplementedError


class PanelMatrix(CpuMatrix):
    """A weight matrix as panels. One that we quantised also has a scale for each column."""

    def __init__(self, format: WeightFormat, panels: Panels, rows: int, column_scales: Floats | None = None) -> None:
        self.format, self.panels, self.rows, self.column_scales = format, panels, rows, column_scales
        self.columns = panels.shape[1] * format.block_columns if column_scales is None else len(column_scales)

    @classmethod
    def of(cls, parts: Sequence[torch.Tensor], allocate: Allocate | None = aligned_empty) -> Self:
        """Stack the parts by rows, exactly. Without `allocate`, a single part may be rewritten in place."""
        format = exact_format(parts)
        return cls(format, format.repack(parts, allocate), rows=sum(map(len, parts)))

    @classmethod
    def of_blocks(cls, parts: Sequence[Blocks], allocate: Allocate = aligned_empty) -> Self:
        """Stack parts of one block type by rows: exactly if the kernels have the type, and else at 8 bits."""
        data = parts[0].data if len(parts) == 1 else np.concatenate([part.data for part in parts])
        if format := BLOCK_FORMATS.get(parts[0].type):
            return cls(format, format.repack(data, allocate), rows=len(data))
        return cls.of([Blocks(parts[0].type, data).dequantise(torch.float16)], None).quantised(INT8, allocate)

    @classmethod
    def restore(cls, path: Path, format: QuantisedFormat, allocate: Allocate) -> Self:
        stored, rows, column_scales = load_arrays(path, 3)
        panels = allocate(stored.shape, stored.dtype)
        panels[:] = stored
        return cls(format, panels, rows=int(rows), column_scales=column_scales)

    def save(self, path: Path) -> None:
        save_arrays(path, [np.asarray(part) for part in (self.panels, self.rows, self.column_scales)])

    def quantised(self, format: QuantisedFormat, allocate: Allocate = aligned_empty) -> Self:
        if not isinstance(self.format, FloatFormat):
            every = np.arange(self.rows)
            values = in_runs((self.rows, self.columns), torch.bfloat16, lambda rows: self.gather(every[rows]))
            return self.of([values], None).quantised(format, allocate)
        panels, column_scales = format.repack(self.format, self.panels, allocate)
        return type(self)(format, panels, rows=self.rows, column_scales=column_scales)

    def multiply_into(self, stream: Stream, inputs: Floats, outputs: Floats, first: int, add: bool) -> None:
        prepared = self.format.prepare_inputs(stream, inputs, self.column_scales)
        if self.rows % PANEL:
            padded = stream.empty((len(inputs), len(self.panels) * PANEL))
            self._launch(stream, prepared, padded, 0, add=False)
            row_ops.place(stream, padded[:, : self.rows], outputs, first, add)
        else:
            self._launch(stream, prepared, outputs, first, add)

    def gather(self, rows: NDArray[np.int64]) -> Floats:
        if rows.size and not 0 <= rows.min() <= rows.max() < self.rows:
            raise IndexError(f"the table has rows from 0 to {self.rows - 1}")
        picked = self.format.dequantise(self.panels, self.column_scales, rows.ravel())
        return np.ascontiguousarray(picked).reshape(*rows.shape, self.columns)

    @property
    def least_run(self) -> int:
        """The fewest panels that are worth a task."""
        return -(-_TASK_BYTES * len(self.panels) // self.panels.nbytes)

    def _launch(self, stream: Stream, inputs: NDArray[Any], outputs: Floats, first: int, add: bool) -> None:
        """Launch a task for each block of tokens and run of panels."""
        panels, tokens = self.panels, len(inputs)
        blocks = -(-tokens // (max(_BLOCK_BYTES // (4 * inputs.shape[1] * TILE), 4) * TILE))
        block = -(-tokens // (max(blocks, 1) * TILE)) * TILE
        run = max(self.least_run, len(panels) // _MOST_TASKS)
        tasks = blocks * -(-len(panels) // run)
        stream.launch(_matmul, tasks, panels, run, inputs, block, outputs, first, add, format=self.format)


class MixedMatrix(CpuMatrix):
    """Matrices in different formats, stacked by rows."""

    def __init__(self, parts: Sequence[PanelMatrix]) -> None:
        self._parts, self.rows, self.columns = parts, sum(part.rows for part in parts), parts[0].columns

    def multiply_into(self, stream: Stream, inputs: Floats, outputs: Floats, first: int, add: bool) -> None:
        for part, start in zip(
            self._parts, accumulate((part.rows for part in self._parts), initial=first), strict=False
        ):
            part.multiply_into(stream, inputs, outputs, start, add)

    def gather(self, rows: NDArray[np.int64]) -> Floats:
        return np.concatenate([part.gather(np.arange(part.rows)) for part in self._parts])[rows]


def stack(parts: Sequence[Part], allocate: Allocate = aligned_empty) -> PanelMatrix | MixedMatrix:
    """Stack a checkpoint's parts by rows, whatever their types."""
    runs: list[list[Any]] = [
        list(run) for _, run in groupby(parts, lambda part: isinstance(part, Blocks) and part.type)
    ]
    matrices = [
        (PanelMatrix.of_blocks if isinstance(run[0], Blocks) else PanelMatrix.of)(run, allocate) for run in runs
    ]
    return matrices[0] if len(matrices) == 1 else MixedMatrix(matrices)


@step()
def _matmul(
    task: int, format: Any, panels: Any, run: int, inputs: Any, block: int, outputs: Any, first: int, add: bool
) -> None:
    which_block, which_run = divmod(task, -(-len(panels) // run))
    tokens, start = slice(which_block * block, (which_block + 1) * block), which_run * run
    multiply_panels(format, panels[start : start + run], inputs[tokens], outputs[tokens], first + start * PANEL, add)


@compiled()
def multiply_panels(format: Any, panels: Any, inputs: Any, outputs: Any, first: int, add: bool) -> None:
    """Multiply all inputs by a run of panels, into the columns of `outputs` from `first` on."""
    (rows, stride), width, (count, depth, size) = inputs.shape, outputs.shape[1], panels.shape
    # The first tile reads a whole panel, so what the later tiles prefetch has to be of the next one.
    ahead = PREFETCH_BYTES // panels.itemsize + depth * size - depth * size // -(-rows // TILE)
    for index in range(count):
        panel, target = (panels, index * depth * size, ahead), (outputs, first + index * PANEL, width)
        multiply_panel(format, panel, (inputs, 0, stride), target, rows, depth, add)
