"""The one inner loop of all quantised formats: sum a group of columns in integers, and then scale the sum.

A panel is [block, bytes]. A block is one or more groups, and its layout is the format's own. Levels unpack to vectors
of LANES 32-bit words, one vector for the panel's even rows and one for its odd rows.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Final, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy.typing import NDArray

from modules.kernels.cpu.arena import CACHE_LINE
from modules.kernels.cpu.tape import Stream
from modules.kernels.cpu.vectors import HAS_VNNI, I64, LANES, Vectors
from modules.kernels.formats.activations import InputLayout, quantise_inputs
from modules.kernels.formats.contract import Floats, Tile, WeightFormat

_PLANES: Final = (8, 4, 2, 1)
_LARGEST_SHORT: Final = 32767


class Group(NamedTuple):
    """One group of a panel, as LLVM values. A weight is its level times the scale, plus the minimum if any."""

    levels: ir.Value
    """A pointer to the packed levels."""
    scales: Sequence[ir.Value]
    """For the even rows, and for the odd rows."""
    minimums: Sequence[ir.Value] = ()


class IntegerFormat(WeightFormat, InputLayout):
    """Weights as integer levels. A format says where a group's levels and scales are, and how the levels unpack."""

    dtype: type[np.generic] = np.uint8
    interleave = 1
    groups = 1
    """In a block."""

    @property
    @abstractmethod
    def block_bytes(self) -> int: ...

    @property
    def block_columns(self) -> int:
        return self.groups * self.group_size

    @property
    def highest_level(self) -> int:
        return (1 << self.bits) - 1

    @abstractmethod
    def emit_block(self, vectors: Vectors, block: ir.Value) -> Callable[[ir.Value], Group]:
        """Emit the loading of what a block's groups share. Returns what emits a group, from its index."""

    def planes(self) -> list[int]:
        """Return the widths of the bit planes that hold the levels, the lowest bits first."""
        return [width for width in _PLANES if self.bits & width]

    def emit_unpack(self, vectors: Vectors, packed: ir.Value, step: int) -> list[ir.Value]:
        """Emit the unpacking of a few columns, to a vector for the even rows and one for the odd rows.

        For 8-bit inputs a step is four columns, as unsigned bytes. For 12-bit inputs it is two, as the high bytes of
        signed shorts. In a plane, consecutive unpacked vectors share the bytes of one stored vector.
        """
        builder, shorts, halves = vectors.builder, vectors.shorts, []
        for unpacked in (2 * step, 2 * step + 1):
            levels, low = shorts(0), 0
            for width in self.planes():
                vector, bit = divmod(low * self.group_size // 2 + unpacked * width, 8)
                stored = vectors.load(vectors.at(packed, vector, 4 * LANES), shorts)
                moved = (builder.lshr if bit > low else builder.shl)(stored, shorts(abs(bit - low)))
                levels = builder.or_(levels, builder.and_(moved, shorts(((1 << width) - 1 << low) * 0x0101)))
                low += width
            halves.append(builder.bitcast(levels, vectors.bytes))
        return halves

    def prepare_inputs(self, stream: Stream, inputs: Floats, column_scales: Floats | None) -> NDArray[np.int32]:
        return quantise_inputs(stream, self, inputs, column_scales)

    def emit_loop(self, vectors: Vectors, tile: Tile, depth: ir.Value) -> None:
        builder, share = vectors.builder, self.block_bytes // self.groups
        prefetch_at = tile.prefetch_path(vectors, builder.mul(depth, I64(self.groups)), share)
        with cgutils.for_range(builder, depth) as blocks:
            block = vectors.at(tile.weights, blocks.index, self.block_bytes)
            starts = [vectors.at(source, blocks.index, self.groups * self.input_words) for source in tile.inputs]
            emit_group = self.emit_block(vectors, block)
            with cgutils.for_range(builder, I64(self.groups)) as groups:
                ahead = prefetch_at(builder.add(builder.mul(blocks.index, I64(self.groups)), groups.index))
                for line in range(0, share, CACHE_LINE):
                    vectors.prefetch(vectors.at(ahead, line))
                inputs = [vectors.at(start, groups.index, self.input_words) for start in starts]
                self._emit_sums(vectors, emit_group(groups.index), inputs, tile.sums)

    def _emit_sums(self, vectors: Vectors, group: Group, inputs: list[ir.Value], sums: list[list[ir.Value]]) -> None:
        builder, last = vectors.builder, self.input_words - 1
        for source, dots, totals in zip(inputs, self._emit_dots(vectors, group.levels, inputs), sums, strict=True):
            input_scale = vectors.broadcast(vectors.at(source, last), vectors.floats)
            for dot, scale, total in zip(dots, group.scales, totals, strict=True):
                vectors.accumulate(total, builder.sitofp(dot, vectors.floats), builder.fmul(scale, input_scale))
            for minimum, total in zip(group.minimums, totals, strict=False):
                vectors.accumulate(total, minimum, vectors.broadcast(vectors.at(source, last - 1), vectors.floats))

    def _emit_dots(self, vectors: Vectors, packed: ir.Value, inputs: list[ir.Value]) -> list[list[ir.Value]]:
        """Emit one group's dot products: two int32 vectors for each row of inputs."""
        builder = vectors.builder

        def add_steps(sums: list[list[ir.Value]], steps: range, nibble: int | None = None) -> list[list[ir.Value]]:
            for step in steps:
                halves = self.emit_unpack(vectors, packed, step)
                if nibble is not None:
                    halves = [builder.and_(builder.lshr(h, vectors.bytes(nibble)), vectors.bytes(15)) for h in halves]
                for source, pair in zip(inputs, sums, strict=True):
                    value = vectors.broadcast(vectors.at(source, step), halves[0].type)
                    pair[:] = (
                        vectors.add_products(total, half, value) for total, half in zip(pair, halves, strict=True)
                    )
            return sums

        dots = [  # they start from the offset that cancels the zero point
            [vectors.broadcast(vectors.at(source, self.steps), vectors.words) if self.zero_point else vectors.words(0)]
            * 2
            for source in inputs
        ]
        if HAS_VNNI or self.input_bits == 12:
            return add_steps(dots, range(self.steps))
        # Without VNNI, bytes' products are summed in shorts for as long as those cannot overflow. One pair of products
        # of whole bytes already could, so these go a nibble at a time.
        nibbles, highest = ((0, 4), 15) if self.highest_level > 127 else ((None,), self.highest_level)
        run = _LARGEST_SHORT // (2 * 128 * highest)
        for nibble in nibbles:
            for first in range(0, self.steps, run):
                shorts = add_steps([[vectors.shorts(0)] * 2 for _ in inputs], range(self.steps)[first:][:run], nibble)
                for pair, partial in zip(dots, shorts, strict=True):
                    widened = (vectors.pair_products(each, vectors.shorts(1 << (nibble or 0))) for each in partial)
                    pair[:] = map(builder.add, pair, widened)
        return dots
