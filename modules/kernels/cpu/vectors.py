"""The processor's vector instructions, as LLVM IR. Each has a portable form."""

from collections.abc import Callable, Sequence
from typing import Any, Final

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

_TARGET: Final = get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
FEATURES: Final = frozenset(feature[1:] for feature in _TARGET.split(",") if feature.startswith("+"))
LANES = 16 if "avx512bw" in FEATURES else 8  # LLVM splits 8 lanes over NEON's or SSE's narrower registers
PANEL = 2 * LANES
HAS_VNNI: Final = {"avx512bw", "avx512vnni"} <= FEATURES
HAS_FLOAT16: Final = not FEATURES.isdisjoint({"f16c", "fp-armv8"})

F32, I8, I16, I32, I64 = ir.FloatType(), *(ir.IntType(bits) for bits in (8, 16, 32, 64))
# By lanes and by the width of what is multiplied.
_PAIR_INSTRUCTIONS: Final = {
    (8, 8): ("avx2", "llvm.x86.avx2.pmadd.ub.sw"),
    (8, 16): ("avx2", "llvm.x86.avx2.pmadd.wd"),
    (16, 8): ("avx512bw", "llvm.x86.avx512.pmaddubs.w.512"),
    (16, 16): ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
}
_LOOK_UP_INSTRUCTIONS: Final = {8: ("avx2", "llvm.x86.avx2.pshuf.b"), 16: ("avx512bw", "llvm.x86.avx512.pshuf.b.512")}


class Vectors:
    """Emits vector instructions through an IR builder."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder
        self.floats, self.words = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
        self.shorts, self.bytes = ir.VectorType(I16, 2 * LANES), ir.VectorType(I8, 4 * LANES)

    def at(self, pointer: ir.Value, index: ir.Value | int, stride: int = 1) -> ir.Value:
        offset = I64(index * stride) if isinstance(index, int) else self.builder.mul(index, I64(stride))
        return self.builder.gep(pointer, [offset])

    def load(self, pointer: ir.Value, kind: ir.Type) -> ir.Value:
        return self.builder.load(self.builder.bitcast(pointer, kind.as_pointer()), align=1)

    def store(self, value: ir.Value, pointer: ir.Value) -> None:
        self.builder.store(value, self.builder.bitcast(pointer, value.type.as_pointer()), align=1)

    def shuffle(self, first: ir.Value, second: ir.Value, lanes: list[int]) -> ir.Value:
        return self.builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(lanes))

    def broadcast(self, pointer: ir.Value, kind: ir.Type) -> ir.Value:
        """Load four bytes, and repeat them in every lane."""
        return self.builder.bitcast(self.splat(self.load(pointer, F32), LANES), kind)

    def splat(self, value: ir.Value, lanes: int) -> ir.Value:
        one = self.builder.insert_element(ir.VectorType(value.type, lanes)(None), value, I32(0))
        return self.shuffle(one, one, [0] * lanes)

    def reduce(self, operation: str, words: ir.Value) -> ir.Value:
        return self.call(f"llvm.vector.reduce.{operation}.v{words.type.count}i32", I32, words)

    def fold(self, combine: Callable[[ir.Value, ir.Value], ir.Value], values: ir.Value) -> ir.Value:
        """Reduce a vector by halves, in an order that does not depend on the compiler."""
        size = values.type.count
        while size := size // 2:
            values = combine(*(self.shuffle(values, values, list(range(at, at + size))) for at in (0, size)))
        return self.builder.extract_element(values, I32(0))

    def load_halves(self, pointer: ir.Value) -> ir.Value:
        """Load a vector of finite float16 values as float32."""
        builder, words = self.builder, self.words
        if HAS_FLOAT16:
            return builder.fpext(self.load(pointer, ir.VectorType(ir.HalfType(), LANES)), self.floats)
        moved = builder.shl(builder.sext(self.load(pointer, ir.VectorType(I16, LANES)), words), words(13))
        return builder.fmul(
            builder.bitcast(builder.and_(moved, words(~0x70000000)), self.floats), self.floats(2.0**112)
        )

    def look_up(self, table: Sequence[int], indices: ir.Value) -> ir.Value:
        """Replace bytes below 16 by the table's."""
        builder, (feature, name) = self.builder, _LOOK_UP_INSTRUCTIONS[LANES]
        if feature in FEATURES:
            return self.call(name, self.bytes, self.bytes([*table] * (LANES // 4)), indices)
        choices = [self.bytes(value) for value in table]
        for bit in range(4):
            is_set = builder.icmp_unsigned("!=", builder.and_(indices, self.bytes(1 << bit)), self.bytes(0))
            choices = [builder.select(is_set, *pair) for pair in zip(choices[1::2], choices[::2], strict=True)]
        return choices[0]

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), arguments)

    def multiply_add(self, left: ir.Value, right: ir.Value, total: ir.Value) -> ir.Value:
        return self.call(f"llvm.fmuladd.v{LANES}f32", self.floats, left, right, total)

    def accumulate(self, total: ir.Value, left: ir.Value, right: ir.Value) -> None:
        self.builder.store(self.multiply_add(left, right, self.builder.load(total)), total)

    def pair_products(self, left: ir.Value, right: ir.Value) -> ir.Value:
        """Multiply integers and add neighbours, in twice the bits. Bytes on the left are unsigned."""
        builder, bits, count = self.builder, left.type.element.width, left.type.count
        feature, name = _PAIR_INSTRUCTIONS[LANES, bits]
        if feature in FEATURES:
            return self.call(name, self.shorts if bits == 8 else self.words, left, right)
        wide = ir.VectorType(ir.IntType(2 * bits), count)
        products = builder.mul((builder.zext if bits == 8 else builder.sext)(left, wide), builder.sext(right, wide))
        return builder.add(*(self.shuffle(products, products, list(range(odd, count, 2))) for odd in (0, 1)))

    def add_products(self, total: ir.Value, left: ir.Value, right: ir.Value) -> ir.Value:
        """Add `pair_products`. With VNNI, the products of bytes are added in fours, to words."""
        if HAS_VNNI:
            name = "vpdpbusd" if left.type == self.bytes else "vpdpwssd"
            return self.call(f"llvm.x86.avx512.{name}.512", self.words, total, left, right)
        value = self.builder.add(total, self.pair_products(left, right))
        if _PAIR_INSTRUCTIONS[LANES, 16][0] not in FEATURES:
            return value
        # An empty asm statement keeps LLVM from reassociating a long sum, which would spill registers.
        return self.builder.asm(ir.FunctionType(value.type, [value.type]), "", "=v,0", [value], side_effect=True)

    def prefetch(self, pointer: ir.Value) -> None:
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))


@intrinsic(prefer_literal=True)
def largest(_: Any, floats: Any, count: Any) -> Any:
    """Return the maximum of the first `count` floats, where `count` is a constant. A loop would not vectorise."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> Any:
        vectors, size = Vectors(builder), count.literal_value
        values = vectors.load(context.make_array(floats)(context, builder, arguments[0]).data, ir.VectorType(F32, size))
        return vectors.fold(lambda low, high: builder.select(builder.fcmp_ordered(">", low, high), low, high), values)

    return types.float32(floats, count), emit


@intrinsic
def add_outer_product(_: Any, panel: Any, factor: Any, column: Any, row: Any, out: Any) -> Any:
    """Write `factor * panel + column * row`, where a row has PANEL floats. `out` may be the panel itself."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> Any:
        source, left, right, target = (
            context.make_array(signature.args[at])(context, builder, arguments[at]) for at in (0, 2, 3, 4)
        )
        vectors = Vectors(builder)
        kept = vectors.splat(arguments[1], LANES)
        halves = [vectors.load(vectors.at(right.data, half, LANES), vectors.floats) for half in range(2)]
        with cgutils.for_range(builder, left.nitems) as loop:
            weight = vectors.broadcast(vectors.at(left.data, loop.index), vectors.floats)
            for half, values in enumerate(halves):
                old, new = (
                    vectors.at(vectors.at(each.data, loop.index, PANEL), half, LANES) for each in (source, target)
                )
                vectors.store(
                    vectors.multiply_add(weight, values, builder.fmul(kept, vectors.load(old, kept.type))), new
                )
        return context.get_dummy_value()

    return types.void(panel, types.float32, column, row, out), emit
