"""The interface of a weight format.

A matrix is stored as panels. A panel is PANEL of its rows, interleaved, so that one pass over memory serves them all.
A format is also an argument of the kernels, and Numba compiles a version of each for every format.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike, NDArray

from modules.kernels.cpu.compiling import CompileTimeType
from modules.kernels.cpu.tape import Stream
from modules.kernels.cpu.vectors import I64, PANEL, Vectors

Floats = NDArray[np.float32]
Panels = NDArray[Any]
"""[panel, depth, elements]. A step in depth is one column, or one block of columns."""
Allocate = Callable[[tuple[int, ...], DTypeLike], NDArray[Any]]


class Tile(NamedTuple):
    """The operands of the matmul's inner loop, as LLVM values: one panel, and a few rows of inputs."""

    weights: ir.Value
    prefetch_distance: ir.Value
    turn: ir.Value
    turns: ir.Value
    """How many tiles read this panel, one after another."""
    inputs: list[ir.Value]
    sums: list[list[ir.Value]]
    """Two float32 vectors for each row of inputs, which hold the panel's rows in the order of `halves`."""

    def prefetch_path(self, vectors: Vectors, steps: ir.Value, stride: int) -> Callable[[ir.Value], ir.Value]:
        """Return where to prefetch at each step of the loop. Tiles share the work, so that memory never idles."""
        builder = vectors.builder
        pace = builder.udiv(builder.add(self.turns, I64(stride - 1)), self.turns)
        start = vectors.at(
            self.weights, builder.add(self.prefetch_distance, builder.mul(builder.mul(self.turn, steps), pace))
        )
        return lambda step: vectors.at(start, builder.mul(step, pace))


class WeightFormat(ABC):
    """One way to store weights. A format has no state, and a class of its own."""

    name: str
    bits: int
    dtype: type[np.generic]
    """The type of its panels' elements. Several formats may share one."""
    interleave: int
    """How many neighbouring rows of a panel unpack into the same vector."""

    def __init__(self) -> None:
        self._numba_type_ = FormatType(type(self))

    @property
    def block_columns(self) -> int:
        """The columns in a step of a panel's depth."""
        return 1

    def halves(self) -> list[list[int]]:
        """Return which of a panel's rows each of the two vectors holds."""
        return [[row for row in range(PANEL) if row // self.interleave % 2 == half] for half in range(2)]

    @abstractmethod
    def prepare_inputs(self, stream: Stream, inputs: Floats, column_scales: Floats | None) -> NDArray[Any]:
        """Return contiguous activations as the inner loop reads them, with a row for each token."""

    @abstractmethod
    def emit_loop(self, vectors: Vectors, tile: Tile, depth: ir.Value) -> None:
        """Emit the inner loop, which adds a panel times the inputs to the tile's sums."""

    @abstractmethod
    def dequantise(self, panels: Panels, column_scales: Floats | None, rows: NDArray[np.int64]) -> Floats:
        """Return some of the matrix's rows."""


class FormatType(CompileTimeType):
    """Numba's type of a format."""

    def __init__(self, kind: type[WeightFormat]) -> None:
        self.kind = kind
        super().__init__(f"format_{kind.name}")
