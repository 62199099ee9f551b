"""The inner loop of every product: some rows of inputs times one panel.

A panel is PANEL rows of a matrix, interleaved, so that one pass over memory serves them all. One of floats is
[column, PANEL] and takes float32 inputs. `quantising.py` lays out the int8 and int4 ones, and their inputs.
"""

from typing import Any, Final

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from modules.kernels.cpu.compiling import compiled
from modules.kernels.cpu.vectors import HAS_VNNI, I64, LANES, PANEL, Vectors
from modules.kernels.formats.quantised import GROUP, group_bytes, group_words

TILE: Final = 6  # rows at once: twelve sums, two weight vectors and one input fill AVX2's sixteen registers

_UNROLL: Final = 4
_CACHE_LINE: Final = 64


class _Tile:
    """Adds up the products of a panel and some rows, with two vectors of sums a row."""

    def __init__(self, vectors: Vectors, weights: ir.Value, ahead: ir.Value, sources: list[ir.Value]) -> None:
        self._vectors, self._builder = vectors, vectors.builder
        self._weights, self._ahead, self._sources = weights, ahead, sources
        self.sums = [
            [cgutils.alloca_once_value(self._builder, vectors.floats(None)) for _ in range(2)] for _ in sources
        ]

    def add_floats(self, depth: ir.Value, dtype: Any) -> None:
        vectors, builder = self._vectors, self._builder

        def add_column(column: ir.Value, starts_line: bool) -> None:
            pointer = vectors.at(self._weights, column, PANEL)
            if starts_line:
                vectors.prefetch(vectors.at(pointer, self._ahead))
            halves = vectors.widen(pointer, dtype)
            for source, totals in zip(self._sources, self.sums, strict=True):
                value = vectors.broadcast(vectors.at(source, column), vectors.floats)
                for half, total in zip(halves, totals, strict=True):
                    vectors.accumulate(total, half, value)

        unrolled = builder.and_(depth, I64(-_UNROLL))
        with cgutils.for_range_slice(builder, I64(0), unrolled, I64(_UNROLL)) as (column, _):
            for step in range(_UNROLL):
                add_column(builder.add(column, I64(step)), step * PANEL * dtype.bitwidth // 8 % _CACHE_LINE == 0)
        with cgutils.for_range_slice(builder, unrolled, depth, I64(1)) as (column, _):
            add_column(column, starts_line=False)

    def add_groups(self, groups: ir.Value, bits: int) -> None:
        """Each group is summed in integers, and then scaled."""
        vectors, builder = self._vectors, self._builder
        with cgutils.for_range(builder, groups) as loop:
            group = vectors.at(self._weights, loop.index, group_bytes(bits))
            inputs = [vectors.at(source, loop.index, group_words(bits)) for source in self._sources]
            for line in range(0, group_bytes(bits), _CACHE_LINE):
                vectors.prefetch(vectors.at(vectors.at(group, line), self._ahead))
            dots = (self._dots_of_int8 if bits == 8 else self._dots_of_int4)(vectors.at(group, 2 * PANEL), inputs)
            pairs = vectors.load(group, vectors.words)
            even, odd = builder.shl(pairs, vectors.words(16)), builder.and_(pairs, vectors.words(-65536))
            scales = [builder.bitcast(half, vectors.floats) for half in (even, odd)]
            for source, pair, totals in zip(inputs, dots, self.sums, strict=True):
                step = vectors.broadcast(vectors.at(source, group_words(bits) - 1), vectors.floats)
                for dot, scale, total in zip(pair, scales, totals, strict=True):
                    vectors.accumulate(total, builder.sitofp(dot, vectors.floats), builder.fmul(scale, step))

    def _dots_of_int8(self, weights: ir.Value, inputs: list[ir.Value]) -> list[list[ir.Value]]:
        vectors, builder, shorts = self._vectors, self._builder, self._vectors.shorts

        def halves(both: ir.Value) -> list[ir.Value]:
            return [builder.shl(both, shorts(8)), builder.and_(both, shorts(-256))]

        return self._dots(weights, inputs, [vectors.words(0)] * len(inputs), GROUP // 2, halves)

    def _dots_of_int4(self, weights: ir.Value, inputs: list[ir.Value]) -> list[list[ir.Value]]:
        vectors, builder, shorts = self._vectors, self._builder, self._vectors.shorts

        def halves(both: ir.Value) -> list[ir.Value]:
            nibbles = (builder.and_(half, shorts(0x0F0F)) for half in (both, builder.lshr(both, shorts(4))))
            return [builder.bitcast(half, vectors.bytes) for half in nibbles]

        kind = vectors.words if HAS_VNNI else shorts
        offsets = [vectors.broadcast(vectors.at(source, GROUP // 4), kind) for source in inputs]
        dots = self._dots(weights, inputs, offsets, GROUP // 4, halves)
        return dots if HAS_VNNI else [[vectors.pair_products(dot, shorts(1)) for dot in pair] for pair in dots]

    def _dots(
        self, weights: ir.Value, inputs: list[ir.Value], starts: list[ir.Value], steps: int, halves: Any
    ) -> list[list[ir.Value]]:
        vectors = self._vectors
        dots = [[start, start] for start in starts]
        for step in range(steps):
            parts = halves(vectors.load(vectors.at(weights, step, 4 * LANES), vectors.shorts))
            for source, pair in zip(inputs, dots, strict=True):
                value = vectors.broadcast(vectors.at(source, step), parts[0].type)
                for half, part in enumerate(parts):
                    pair[half] = vectors.add_products(pair[half], part, value)
        return dots


@intrinsic(prefer_literal=True)
def _tile(_: Any, panel: Any, inputs: Any, outputs: Any, depth: Any, add: Any, first: Any, count: Any) -> Any:
    """`count` rows from `first` on. `count` is a constant."""
    dtype = panel[0].dtype
    bits = {types.int8: 8, types.uint8: 4}.get(dtype)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> Any:
        def place(index: int) -> tuple[ir.Value, ir.Value]:
            array, start, step = cgutils.unpack_tuple(builder, arguments[index])
            data = context.make_array(signature.args[index][0])(context, builder, array).data
            return builder.gep(data, [start]), step

        def rows(start: ir.Value, stride: ir.Value) -> list[ir.Value]:
            indices = (builder.add(first, I64(row)) for row in range(count.literal_value))
            return [builder.gep(start, [builder.mul(index, stride)]) for index in indices]

        vectors, (depth, add, first) = Vectors(builder), arguments[3:6]
        tile, targets = _Tile(vectors, *place(0), rows(*place(1))), rows(*place(2))
        if bits:
            tile.add_groups(depth, bits)
        else:
            tile.add_floats(depth, dtype)
        results = [vectors.join(builder.load(low), builder.load(high), dtype) for low, high in tile.sums]
        with builder.if_else(add) as branches:
            for adding, branch in zip((True, False), branches, strict=True):
                with branch:
                    for result, target in zip(results, targets, strict=True):
                        vectors.store(
                            builder.fadd(result, vectors.load(target, result.type)) if adding else result, target
                        )
        return context.get_dummy_value()

    return types.void(panel, inputs, outputs, types.int64, types.boolean, types.int64, count), emit


@compiled()
def multiply_panel(panel: Any, inputs: Any, outputs: Any, rows: int, depth: int, add: bool) -> None:
    """Write PANEL outputs a row, or add to them. A row's result does not depend on the others.

    `inputs` and `outputs` are (array, start, stride), and `panel` is (array, start, how far ahead to prefetch), all
    counted in elements. `depth` counts columns, or groups of them in a quantised panel.
    """
    row = 0
    while row < rows:
        left = rows - row
        count = 4 if left == TILE + 1 else min(left, TILE)  # a tile of one would wait on its own sums
        if count == 6:
            _tile(panel, inputs, outputs, depth, add, row, 6)
        elif count == 5:
            _tile(panel, inputs, outputs, depth, add, row, 5)
        elif count == 4:
            _tile(panel, inputs, outputs, depth, add, row, 4)
        elif count == 3:
            _tile(panel, inputs, outputs, depth, add, row, 3)
        elif count == 2:
            _tile(panel, inputs, outputs, depth, add, row, 2)
        else:
            _tile(panel, inputs, outputs, depth, add, row, 1)
        row += count
