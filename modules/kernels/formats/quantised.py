"""The base of the quantised formats: integer levels, with a scale for each row and GROUP columns.

Each column is first divided by its own scale, and its input is multiplied by that. Otherwise the small columns, which
tend to have the largest inputs, would be rounded most coarsely.

A panel is [group, bytes]. A group is PANEL bfloat16 scales, and then vectors of LANES 32-bit words. The words in one
lane hold the levels of two neighbouring rows, in the order that the format chooses.
"""

from abc import abstractmethod
from typing import Any, Literal

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import overload_attribute, overload_method
from numpy.typing import NDArray

from modules.errors import ModelError
from modules.kernels.cpu.arena import CACHE_LINE
from modules.kernels.cpu.compiling import THREAD_POOL
from modules.kernels.cpu.vectors import HAS_VNNI, PANEL, Vectors
from modules.kernels.formats.contract import Allocate, Floats, FormatType, Panels, Tile, WeightFormat
from modules.kernels.formats.floats import FloatFormat
from modules.kernels.formats.quantising import (
    GROUP,
    column_rms,
    dequantise_rows,
    input_words,
    quantise_inputs,
    quantise_weights,
)


class QuantisedFormat(WeightFormat):
    """A format says only how its levels are packed. Numba compiles `pack_word` and `read_level` into the kernels."""

    dtype: type[np.generic] = np.uint8
    interleave = 1
    input_bits: Literal[8, 12]
    """The bits of the quantised activations. It also decides what `emit_unpack` returns."""
    zero_point = 0
    """What is added to each level to make it unsigned, as 8-bit inputs need."""
    peak_levels: tuple[float, ...]
    """The levels at which a group's largest weight is tried. Clipping it a little often suits the others better."""

    @abstractmethod
    def pack_word(self, pairs: Any, step: int, at: int) -> Any:
        """Return a lane's word number `step`. `pairs[column, at]` has the levels of its two rows, a byte each."""

    @abstractmethod
    def read_level(self, packed: Any, lane: int, odd: int, column: int) -> Any:
        """Return the signed level of a lane's even or odd row, from the bytes of a group's words."""

    @abstractmethod
    def emit_unpack(self, vectors: Vectors, packed: ir.Value, step: int) -> list[ir.Value]:
        """Emit the unpacking of a few columns, to a vector for the even rows and one for the odd rows.

        For 8-bit inputs a step is four columns, as unsigned bytes. For 12-bit inputs it is two, as the high bytes of
        signed shorts.
        """

    def gpu_levels(self, packed: torch.Tensor) -> torch.Tensor:
        """Reorder [panel, group, bytes] of levels by rows, in one of the forms that `gpu/matmul.py` reads."""
        raise ModelError(f"{self.name} weights run only on a CPU.")

    @property
    def group_bytes(self) -> int:
        return PANEL * (2 + GROUP * self.bits // 8)

    def repack(self, source: FloatFormat, panels: Panels, allocate: Allocate) -> tuple[Panels, Floats]:
        """Quantise float panels. Returns the new panels, and the column scales."""
        out = allocate((len(panels), -(-panels.shape[1] // GROUP), self.group_bytes), np.uint8)
        column_scales = column_rms(source, panels)
        with THREAD_POOL:
            quantise_weights(source, panels, column_scales, self, out)
        return out.view(self.dtype), column_scales

    def prepare_inputs(self, inputs: Floats, column_scales: Floats | None) -> NDArray[np.int32]:
        words: NDArray[np.int32] = quantise_inputs(inputs, column_scales, self.input_bits, self.zero_point)
        return words

    def dequantise(self, panels: Panels, column_scales: Floats | None, rows: NDArray[np.int64]) -> Floats:
        assert column_scales is not None
        padded: Floats = dequantise_rows(self, panels.view(np.uint8), rows)
        return padded[:, : len(column_scales)] * column_scales

    def emit_loop(self, vectors: Vectors, tile: Tile, depth: ir.Value) -> None:
        """Sum each group in integers, and then scale it."""
        builder, words = vectors.builder, input_words(self.input_bits)
        with cgutils.for_range(builder, depth) as loop:
            group = vectors.at(tile.weights, loop.index, self.group_bytes)
            inputs = [vectors.at(source, loop.index, words) for source in tile.inputs]
            for line in range(0, self.group_bytes, CACHE_LINE):
                vectors.prefetch(vectors.at(vectors.at(group, line), tile.prefetch_distance))
            dots = self._emit_dots(vectors, vectors.at(group, 2 * PANEL), inputs)
            pairs = vectors.load(group, vectors.words)
            even, odd = builder.shl(pairs, vectors.words(16)), builder.and_(pairs, vectors.words(-65536))
            scales = [builder.bitcast(half, vectors.floats) for half in (even, odd)]
            for source, pair, totals in zip(inputs, dots, tile.sums, strict=True):
                input_scale = vectors.broadcast(vectors.at(source, words - 1), vectors.floats)
                for dot, scale, total in zip(pair, scales, totals, strict=True):
                    vectors.accumulate(total, builder.sitofp(dot, vectors.floats), builder.fmul(scale, input_scale))

    def _emit_dots(self, vectors: Vectors, packed: ir.Value, inputs: list[ir.Value]) -> list[list[ir.Value]]:
        """Emit one group's dot products: two int32 vectors for each row of inputs."""
        sums_in_shorts = self.input_bits == 8 and not HAS_VNNI
        if self.input_bits == 12:
            steps, starts = GROUP // 2, [vectors.words(0)] * len(inputs)
        else:  # start from the offset that cancels the zero point
            steps, kind = GROUP // 4, vectors.shorts if sums_in_shorts else vectors.words
            starts = [vectors.broadcast(vectors.at(source, steps), kind) for source in inputs]
        dots = [[start, start] for start in starts]
        for step in range(steps):
            halves = self.emit_unpack(vectors, packed, step)
            for source, pair in zip(inputs, dots, strict=True):
                value = vectors.broadcast(vectors.at(source, step), halves[0].type)
                for index, half in enumerate(halves):
                    pair[index] = vectors.add_products(pair[index], half, value)
        if sums_in_shorts:
            return [[vectors.pair_products(dot, vectors.shorts(1)) for dot in pair] for pair in dots]
        return dots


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
