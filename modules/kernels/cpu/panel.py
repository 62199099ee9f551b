"""The microkernel of every matmul: some rows of inputs times one panel. The weight format emits its inner loop."""

from typing import Any, Final

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from modules.kernels.cpu.compiling import compiled
from modules.kernels.cpu.vectors import I64, PANEL, Vectors
from modules.kernels.formats.contract import Tile

TILE: Final = 6  # rows at once: twelve sums, two weight vectors and one input fill AVX2's sixteen registers


@intrinsic(prefer_literal=True)
def _tile(
    _: Any, format: Any, panel: Any, inputs: Any, outputs: Any, depth: Any, add: Any, place: Any, count: Any
) -> Any:
    """Multiply `count` rows, which is a constant. `place` is the first row, and which tile this is of how many."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> Any:
        def operand(index: int) -> tuple[ir.Value, ir.Value]:
            array, start, step = cgutils.unpack_tuple(builder, arguments[index])
            data = context.make_array(signature.args[index][0])(context, builder, array).data
            return builder.gep(data, [start]), step

        def rows(start: ir.Value, stride: ir.Value) -> list[ir.Value]:
            indices = (builder.add(first, I64(row)) for row in range(count.literal_value))
            return [builder.gep(start, [builder.mul(index, stride)]) for index in indices]

        vectors, weight_format, (depth, add) = Vectors(builder), format.kind(), arguments[4:6]
        first, turn, turns = cgutils.unpack_tuple(builder, arguments[6])
        (weights, distance), sources = operand(1), rows(*operand(2))
        sums = [[cgutils.alloca_once_value(builder, vectors.floats(None)) for _ in range(2)] for _ in sources]
        tile = Tile(weights=weights, prefetch_distance=distance, turn=turn, turns=turns, inputs=sources, sums=sums)
        targets = rows(*operand(3))
        weight_format.emit_loop(vectors, tile, depth)
        unpacked_rows = [row for half in weight_format.halves() for row in half]
        in_order = [unpacked_rows.index(row) for row in range(PANEL)]
        results = [vectors.shuffle(builder.load(low), builder.load(high), in_order) for low, high in sums]
        with builder.if_else(add) as branches:
            for adding, branch in zip((True, False), branches, strict=True):
                with branch:
                    for result, target in zip(results, targets, strict=True):
                        vectors.store(
                            builder.fadd(result, vectors.load(target, result.type)) if adding else result, target
                        )
        return context.get_dummy_value()

    return types.void(format, panel, inputs, outputs, types.int64, types.boolean, place, count), emit


@compiled()
def multiply_panel(format: Any, panel: Any, inputs: Any, outputs: Any, rows: int, depth: int, add: bool) -> None:
    """Write PANEL outputs a row, or add to them. A row's result does not depend on the others.

    `inputs` and `outputs` are (array, start, stride), and `panel` is (array, start, how far ahead to prefetch), all
    counted in elements. `depth` counts columns, or groups of them in a quantised panel.
    """
    turns, row = -(-rows // TILE), 0
    for turn in range(turns):
        count = (rows - row) // (turns - turn)  # of even sizes, because a tile of one row is bound by FMA latency
        place = (row, turn, turns)
        if count == 6:
            _tile(format, panel, inputs, outputs, depth, add, place, 6)
        elif count == 5:
            _tile(format, panel, inputs, outputs, depth, add, place, 5)
        elif count == 4:
            _tile(format, panel, inputs, outputs, depth, add, place, 4)
        elif count == 3:
            _tile(format, panel, inputs, outputs, depth, add, place, 3)
        elif count == 2:
            _tile(format, panel, inputs, outputs, depth, add, place, 2)
        else:
            _tile(format, panel, inputs, outputs, depth, add, place, 1)
        row += count
