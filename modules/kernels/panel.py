"""The inner loop of every product: some rows of float32 inputs times one panel.

A panel is [depth, PANEL]: PANEL rows of a matrix, transposed, so that one pass over memory serves them all. NumPy has
no bfloat16 and Numba no float16, so the array's type names the format: uint16 is bfloat16 and int16 is float16.
"""

from typing import Any, Final

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from modules.kernels.compiling import compiled

_FEATURES: Final = frozenset(name for name, present in binding.get_host_cpu_features().items() if present)
LANES = 16 if "avx512f" in _FEATURES else 8  # LLVM splits 8 lanes over NEON's or SSE's narrower registers
PANEL = 2 * LANES
WIDENS_FLOAT16: Final = "f16c" in _FEATURES or "sse2" not in _FEATURES  # only old x86 lacks the instruction
TILE: Final = 6  # rows at once: twelve sums, two weight vectors and one input fill AVX2's sixteen registers

_UNROLL: Final = 4
_CACHE_LINE_BITS: Final = 512
_F32, _I32, _I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)


class _Vectors:
    """The few vector instructions that a tile is made of."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder
        self.floats = ir.VectorType(_F32, LANES)
        self.words = ir.VectorType(_I32, LANES)

    def load(self, pointer: ir.Value, kind: ir.Type) -> ir.Value:
        return self.builder.load(self.builder.bitcast(pointer, kind.as_pointer()), align=1)

    def store(self, value: ir.Value, pointer: ir.Value) -> None:
        self.builder.store(value, self.builder.bitcast(pointer, value.type.as_pointer()), align=1)

    def shuffle(self, first: ir.Value, second: ir.Value, lanes: list[int]) -> ir.Value:
        return self.builder.shuffle_vector(first, second, ir.VectorType(_I32, len(lanes))(lanes))

    def broadcast(self, pointer: ir.Value) -> ir.Value:
        one = self.builder.insert_element(self.floats(None), self.builder.load(pointer), _I32(0))
        return self.shuffle(one, one, [0] * LANES)

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), arguments)

    def accumulate(self, total: ir.Value, left: ir.Value, right: ir.Value) -> None:
        fused = self.call(f"llvm.fmuladd.v{LANES}f32", self.floats, left, right, self.builder.load(total))
        self.builder.store(fused, total)

    def prefetch(self, pointer: ir.Value) -> None:
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(3), _I32(1))

    def widen(self, pointer: ir.Value, dtype: Any) -> list[ir.Value]:
        """PANEL weights as two float32 vectors: the even and the odd ones for bfloat16, else the two halves."""
        builder = self.builder
        if dtype == types.uint16:
            pairs = self.load(pointer, self.words)
            even, odd = builder.shl(pairs, self.words([16] * LANES)), builder.and_(pairs, self.words([-65536] * LANES))
            return [builder.bitcast(even, self.floats), builder.bitcast(odd, self.floats)]
        starts = [builder.gep(pointer, [_I64(start)]) for start in (0, LANES)]
        if dtype == types.int16:
            halves = ir.VectorType(ir.HalfType(), LANES)
            return [builder.fpext(self.load(start, halves), self.floats) for start in starts]
        return [self.load(start, self.floats) for start in starts]

    def join(self, first: ir.Value, second: ir.Value, dtype: Any) -> ir.Value:
        """Undo the order that `widen` made."""
        order = [row // 2 + row % 2 * LANES if dtype == types.uint16 else row for row in range(PANEL)]
        return self.shuffle(first, second, order)


@intrinsic(prefer_literal=True)
def _tile(_: Any, panel: Any, inputs: Any, outputs: Any, depth: Any, add: Any, first: Any, count: Any) -> Any:
    """`count` rows from `first` on, with all their sums in registers. `count` is a constant."""
    dtype = panel[0].dtype

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> Any:
        def place(index: int) -> tuple[ir.Value, ir.Value]:
            array, start, step = cgutils.unpack_tuple(builder, arguments[index])
            data = context.make_array(signature.args[index][0])(context, builder, array).data
            return builder.gep(data, [start]), step

        def rows(start: ir.Value, stride: ir.Value) -> list[ir.Value]:
            indices = (builder.add(first, _I64(row)) for row in range(count.literal_value))
            return [builder.gep(start, [builder.mul(index, stride)]) for index in indices]

        vectors, (depth, add, first) = _Vectors(builder), arguments[3:6]
        (weights, ahead), sources, targets = place(0), rows(*place(1)), rows(*place(2))
        sums = [[cgutils.alloca_once_value(builder, vectors.floats(None)) for _ in range(2)] for _ in sources]

        def add_column(column: ir.Value, starts_line: bool) -> None:
            pointer = builder.gep(weights, [builder.mul(column, _I64(PANEL))])
            if starts_line:
                vectors.prefetch(builder.gep(pointer, [ahead]))
            halves = vectors.widen(pointer, dtype)
            for source, totals in zip(sources, sums, strict=True):
                value = vectors.broadcast(builder.gep(source, [column]))
                for half, total in zip(halves, totals, strict=True):
                    vectors.accumulate(total, half, value)

        unrolled = builder.and_(depth, _I64(-_UNROLL))
        with cgutils.for_range_slice(builder, _I64(0), unrolled, _I64(_UNROLL)) as (column, _):
            for step in range(_UNROLL):
                add_column(builder.add(column, _I64(step)), step * PANEL * dtype.bitwidth % _CACHE_LINE_BITS == 0)
        with cgutils.for_range_slice(builder, unrolled, depth, _I64(1)) as (column, _):
            add_column(column, starts_line=False)

        results = [vectors.join(builder.load(even), builder.load(odd), dtype) for even, odd in sums]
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
    counted in elements.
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
