"""The base of the formats that keep a GGUF block type's values. Repacking only moves bits, so nothing is rounded.

A block of a panel holds, in this order: the float16 scales and minimums of its rows, each group's integer sub-scales
and sub-minimums, and each group's levels in bit planes.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import gguf
import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from modules.kernels.cpu.compiling import compiled
from modules.kernels.cpu.steps import step
from modules.kernels.cpu.tape import EAGER
from modules.kernels.cpu.vectors import LANES, PANEL, Vectors
from modules.kernels.formats.contract import Allocate, Floats, Panels
from modules.kernels.formats.integers import Group, IntegerFormat

Bits = NDArray[np.int64]
"""Positions in a file's block, as [value, bit], with each value's lowest bit first."""


class Fields(NamedTuple):
    """Where a file's block has what."""

    levels: Bits
    factors: tuple[Bits, ...] = ()
    """The two bytes of the float16 scale, and of the minimum if there is one."""
    sub_factors: tuple[Bits, ...] = ()
    """Each group's integers, by which those are multiplied."""


class BlockFormat(IntegerFormat):
    """A GGUF block type, by the same name. It states only where the file has its fields, and what they mean."""

    table: tuple[int, ...] = ()
    """The value of each level, if they are not evenly spaced."""
    minimum_sign = 1

    def __init__(self) -> None:
        super().__init__()
        self.type = gguf.GGMLQuantizationType[self.name]
        columns, self._file_bytes = gguf.GGML_QUANT_SIZES[self.type]
        self._fields = fields = self.fields(np.arange(8 * self._file_bytes).reshape(-1, 8))
        self.bits, self.groups = fields.levels.shape[1], columns // self.group_size
        self._sub_bits: int = fields.sub_factors[0].shape[1] if fields.sub_factors else 0
        header = -(-2 * len(fields.sub_factors) * self._sub_bits // 8)  # bytes for a lane's two rows
        self._header_parts = [size for size in (2, 1) if header & size]
        self._headers_at, self._header_bytes = 2 * PANEL * len(fields.factors), header * LANES
        self._levels_at: int = self._headers_at + self.groups * self._header_bytes
        self._level_bytes: int = PANEL * self.group_size * self.bits // 8

    @abstractmethod
    def fields(self, block: Bits) -> Fields:
        """Pick the fields out of a block's bytes."""

    @property
    def block_bytes(self) -> int:
        return self._levels_at + self.groups * self._level_bytes

    @property
    def highest_level(self) -> int:
        return max(self.table) + self.zero_point if self.table else super().highest_level

    @property
    def input_peak_levels(self) -> tuple[float, ...]:
        """Three tries take a twelfth off the squared error, and so round more closely than llama.cpp does.

        For longer blocks one is enough, because there llama.cpp has a single scale for all of a block's inputs.
        """
        return (-128.0, -125.0, -122.0) if self.groups == 1 else super().input_peak_levels

    def repack(self, rows: NDArray[np.uint8], allocate: Allocate) -> Panels:
        """Return a file's rows of blocks as panels."""
        padded = (
            np.pad(rows, ((0, -len(rows) % PANEL), (0, 0))) if len(rows) % PANEL else np.require(rows, None, ["C", "W"])
        )
        source = padded.reshape(len(padded) // PANEL, LANES, 2, -1, self._file_bytes)
        panels = allocate((len(source), source.shape[3], self.block_bytes), np.uint8)
        EAGER.launch(_repack, len(panels), source, _moves(self), panels)
        return panels

    def dequantise(self, panels: Panels, column_scales: Floats | None, rows: NDArray[np.int64]) -> Floats:
        blocks = _restore(panels, _moves(self), rows, self._file_bytes)
        return gguf.dequantize(blocks.reshape(len(rows), panels.shape[1] * self._file_bytes), self.type)

    def emit_unpack(self, vectors: Vectors, packed: ir.Value, step: int) -> list[ir.Value]:
        halves = super().emit_unpack(vectors, packed, step)
        table = [value + self.zero_point for value in self.table]
        return [vectors.look_up(table, half) for half in halves] if table else halves

    def emit_sub_factor(self, vectors: Vectors, field: ir.Value) -> ir.Value:
        """Emit the conversion of a sub-scale's or sub-minimum's bits to float32."""
        return vectors.builder.sitofp(field, vectors.floats)

    def emit_block(self, vectors: Vectors, block: ir.Value) -> Callable[[ir.Value], Group]:
        builder, words, bits = vectors.builder, vectors.words, self._sub_bits
        shared = [vectors.load_halves(vectors.at(block, at)) for at in range(0, self._headers_at, 2 * LANES)]
        shared[2:] = (builder.fmul(minimum, vectors.floats(self.minimum_sign)) for minimum in shared[2:])

        def emit_group(index: ir.Value) -> Group:
            start, header, low = vectors.at(vectors.at(block, self._headers_at), index, self._header_bytes), words(0), 0
            for size in self._header_parts:
                part = vectors.load(vectors.at(start, low, LANES), ir.VectorType(ir.IntType(8 * size), LANES))
                header, low = builder.or_(header, builder.shl(builder.zext(part, words), words(8 * low))), low + size
            own = [
                self.emit_sub_factor(vectors, builder.and_(builder.lshr(header, words(at * bits)), words(2**bits - 1)))
                for at in range(2 * len(self._fields.sub_factors))
            ]
            factors = list(map(builder.fmul, shared, own)) or shared or own
            levels = vectors.at(vectors.at(block, self._levels_at), index, self._level_bytes)
            return Group(levels=levels, scales=factors[:2], minimums=factors[2:])

        return emit_group

    def destinations(self, odd: int) -> Iterator[tuple[int, int, int]]:
        """Yield each bit's position in the file's block and, for the first lane, in ours, and the bytes to the next."""
        levels, factors, sub_factors = self._fields
        for index, factor in enumerate(factors):
            for bit, source in enumerate(factor.ravel().tolist()):
                yield source, (2 * index + odd) * 16 * LANES + bit, 2
        for index, factor in enumerate(sub_factors):
            for (group, bit), position in np.ndenumerate(factor):
                at, start = (2 * index + odd) * self._sub_bits + bit, self._headers_at + group * self._header_bytes
                yield (
                    (int(position), 8 * start + at, 2)
                    if at < 16
                    else (int(position), 8 * (start + 2 * LANES) + at - 16, 1)
                )
        low = 0
        for width in self.planes():
            for (column, bit), position in np.ndenumerate(levels[:, low : low + width]):
                group, within = divmod(column, self.group_size)
                vector, shift = divmod(low * self.group_size // 2 + (within // 4 * 2 + odd) * width, 8)
                byte = self._levels_at + group * self._level_bytes + vector * 4 * LANES + column % 4
                yield int(position), 8 * byte + shift + bit, 4
            low += width


@cache
def _moves(format: BlockFormat) -> NDArray[np.uint32]:
    """Return the repacking as rows of: odd row or not, byte in the file, our byte, lane stride, 8 + shift, and mask."""
    masks: Counter[tuple[int, ...]] = Counter()
    for odd in range(2):
        for source, target, stride in format.destinations(odd):
            masks[odd, source // 8, target // 8, stride, 8 + target % 8 - source % 8] += 1 << source % 8
    return np.array([(*move, mask) for move, mask in masks.items()], np.uint32)


@step()
def _repack(index: int, source: Any, moves: Any, panels: Any) -> None:
    for block in range(panels.shape[1]):
        rows, out = source[index, :, :, block], panels[index, block]
        out[:] = 0
        for move in range(len(moves)):
            odd, byte, target, stride = moves[move, 0], moves[move, 1], moves[move, 2], moves[move, 3]
            shift, mask = moves[move, 4], moves[move, 5]
            for lane in range(np.uint64(LANES)):
                out[target + lane * stride] |= (rows[lane, odd, byte] & mask) << shift >> np.uint64(8)


@compiled()
def _restore(panels: Any, moves: Any, rows: Any, size: int) -> Any:
    """Return some rows' blocks as the file has them."""
    out = np.zeros((len(rows), panels.shape[1], size), np.uint8)
    for index, row in enumerate(rows):
        panel, (lane, parity) = panels[row // PANEL], divmod(row % PANEL, 2)
        for move in range(len(moves)):
            if moves[move, 0] == parity:
                byte, at, shift, mask = (
                    moves[move, 1],
                    moves[move, 2] + lane * moves[move, 3],
                    moves[move, 4],
                    moves[move, 5],
                )
                for block in range(len(panel)):
                    out[index, block, byte] |= panel[block, at] << 8 >> shift & mask
    return out
