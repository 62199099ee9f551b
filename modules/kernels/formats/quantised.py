"""The base of the formats that we quantise to: integer levels, with a scale for each row and GROUP columns.

Each column is first divided by its own scale, and its input is multiplied by that. Otherwise the small columns, which
tend to have the largest inputs, would be rounded most coarsely.

A panel is [group, bytes]. A group is PANEL bfloat16 scales, and then vectors of LANES 32-bit words. The words in one
lane hold the levels of two neighbouring rows, in the order that the format chooses.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba.extending import overload_attribute, overload_method
from numpy.typing import NDArray

from modules.errors import ModelError
from modules.kernels.cpu.compiling import THREAD_POOL
from modules.kernels.cpu.vectors import PANEL, Vectors
from modules.kernels.formats.contract import Allocate, Floats, FormatType, Panels
from modules.kernels.formats.floats import FloatFormat
from modules.kernels.formats.integers import Group, IntegerFormat
from modules.kernels.formats.quantising import GROUP, column_rms, dequantise_rows, quantise_weights


class QuantisedFormat(IntegerFormat):
    """A format says only how its levels are packed. Numba compiles `pack_word` and `read_level` into the kernels."""

    group_size = GROUP
    peak_levels: tuple[float, ...]
    """The levels at which a group's largest weight is tried. Clipping it a little often suits the others better."""

    @abstractmethod
    def pack_word(self, pairs: Any, step: int, at: int) -> Any:
        """Return a lane's word number `step`. `pairs[column, at]` has the levels of its two rows, a byte each."""

    @abstractmethod
    def read_level(self, packed: Any, lane: int, odd: int, column: int) -> Any:
        """Return the signed level of a lane's even or odd row, from the bytes of a group's words."""

    def gpu_levels(self, packed: torch.Tensor) -> torch.Tensor:
        """Reorder [panel, group, bytes] of levels by rows, in one of the forms that `gpu/matmul.py` reads."""
        raise ModelError(f"{self.name} weights run only on a CPU.")

    @property
    def block_bytes(self) -> int:
        return PANEL * (2 + GROUP * self.bits // 8)

    def repack(self, source: FloatFormat, panels: Panels, allocate: Allocate) -> tuple[Panels, Floats]:
        """Quantise float panels. Returns the new panels, and the column scales."""
        out = allocate((len(panels), -(-panels.shape[1] // GROUP), self.block_bytes), np.uint8)
        column_scales = column_rms(source, panels)
        with THREAD_POOL:
            quantise_weights(source, panels, column_scales, self, out)
        return out.view(self.dtype), column_scales

    def dequantise(self, panels: Panels, column_scales: Floats | None, rows: NDArray[np.int64]) -> Floats:
        assert column_scales is not None
        padded: Floats = dequantise_rows(self, panels.view(np.uint8), rows)
        return padded[:, : len(column_scales)] * column_scales

    def emit_block(self, vectors: Vectors, block: ir.Value) -> Callable[[ir.Value], Group]:
        builder, pairs = vectors.builder, vectors.load(block, vectors.words)
        even, odd = builder.shl(pairs, vectors.words(16)), builder.and_(pairs, vectors.words(-65536))
        scales = [builder.bitcast(half, vectors.floats) for half in (even, odd)]
        return lambda _: Group(levels=vectors.at(block, 2 * PANEL), scales=scales)


# Numba's strict check of an overload would compare type annotations too.
def _expose_constant(name: str) -> None:
    """Let kernels read an attribute of a format, as a compile-time constant."""

    @overload_attribute(FormatType, name, strict=False)
    def attribute(self: Any) -> Any:
        value = getattr(self.kind, name)
        return lambda self: value


for _name in ("bits", "zero_point", "peak_levels"):
    _expose_constant(_name)


@overload_method(FormatType, "pack_word", strict=False)
def _pack_word(self: Any, pairs: Any, step: int, at: int) -> Any:
    return self.kind.pack_word


@overload_method(FormatType, "read_level", strict=False)
def _read_level(self: Any, packed: Any, lane: int, odd: int, column: int) -> Any:
    return self.kind.read_level
