"""Multiply float32 activations by 16-bit weights, without rounding either.

A weight matrix is stored as panels: each holds PANEL output rows, transposed, so that one pass over memory serves
them all. NumPy has no bfloat16 and Numba no float16, so the array's type names the format: uint16 is bfloat16 and
int16 is float16.

Numba's cache watches only the file of a compiled function, so the intrinsics live here too.
"""

import threading
from typing import Any, Final

import numba
import numpy as np
from llvmlite import binding, ir
from numba import njit, prange, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

_FEATURES: Final = frozenset(name for name, present in binding.get_host_cpu_features().items() if present)
LANES = 16 if "avx512f" in _FEATURES else 8  # LLVM splits 8 lanes over NEON's or SSE's narrower registers
PANEL = 2 * LANES
WIDENS_FLOAT16: Final = "f16c" in _FEATURES or "sse2" not in _FEATURES  # only old x86 lacks the instruction

_TILE: Final = 6  # tokens at once: twelve sums, two weight vectors and one input fill AVX2's sixteen registers
_BLOCK_BYTES: Final = 192 * 1024  # inputs that stay in the level-2 cache while the panels stream past
_PREFETCH: Final = 1024  # weights ahead
_UNROLL: Final = 4
_F32, _I32, _I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)

# Where OpenMP is missing, as on macOS, Numba's own thread pool aborts if two threads enter it.
_POOL: Final = threading.Lock()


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

    def widen(self, pointer: ir.Value, bfloat: bool) -> list[ir.Value]:
        """PANEL weights as two float32 vectors: the even and the odd ones for bfloat16, else the two halves."""
        builder = self.builder
        if not bfloat:
            halves = ir.VectorType(ir.HalfType(), LANES)
            starts = (builder.gep(pointer, [_I64(start)]) for start in (0, LANES))
            return [builder.fpext(self.load(start, halves), self.floats) for start in starts]
        pairs = self.load(pointer, self.words)
        even, odd = builder.shl(pairs, self.words([16] * LANES)), builder.and_(pairs, self.words([-65536] * LANES))
        return [builder.bitcast(even, self.floats), builder.bitcast(odd, self.floats)]

    def join(self, first: ir.Value, second: ir.Value, bfloat: bool) -> ir.Value:
        """Undo the order that `widen` made."""
        order = [row // 2 + row % 2 * LANES if bfloat else row for row in range(PANEL)]
        return self.shuffle(first, second, order)


@intrinsic(prefer_literal=True)
def _tile(_: Any, panels: Any, inputs: Any, outputs: Any, panel: Any, first: Any, count: Any) -> Any:
    """Write one panel's outputs for `count` tokens from `first` on. `count` is a constant."""
    tokens, bfloat = count.literal_value, panels.dtype == types.uint16

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> Any:
        panels, inputs, outputs = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args[:3], arguments[:3], strict=True)
        )
        panel, first = arguments[3:5]
        vectors = _Vectors(builder)
        depth, width = builder.extract_value(inputs.shape, 1), builder.extract_value(outputs.shape, 1)
        weights = builder.gep(panels.data, [builder.mul(panel, builder.mul(depth, _I64(PANEL)))])
        indices = [builder.add(first, _I64(token)) for token in range(tokens)]
        rows = [builder.gep(inputs.data, [builder.mul(index, depth)]) for index in indices]
        sums = [[cgutils.alloca_once_value(builder, vectors.floats(None)) for _ in range(2)] for _ in rows]

        def add_column(column: ir.Value, starts_line: bool) -> None:
            pointer = builder.gep(weights, [builder.mul(column, _I64(PANEL))])
            if starts_line:
                vectors.prefetch(builder.gep(pointer, [_I64(_PREFETCH)]))
            halves = vectors.widen(pointer, bfloat)
            for row, totals in zip(rows, sums, strict=True):
                value = vectors.broadcast(builder.gep(row, [column]))
                for half, total in zip(halves, totals, strict=True):
                    vectors.accumulate(total, half, value)

        unrolled = builder.and_(depth, _I64(-_UNROLL))
        with cgutils.for_range_slice(builder, _I64(0), unrolled, _I64(_UNROLL)) as (column, _):
            for step in range(_UNROLL):
                add_column(builder.add(column, _I64(step)), starts_line=step * PANEL % 32 == 0)
        with cgutils.for_range_slice(builder, unrolled, depth, _I64(1)) as (column, _):
            add_column(column, starts_line=False)

        for index, (even, odd) in zip(indices, sums, strict=True):
            offset = builder.add(builder.mul(index, width), builder.mul(panel, _I64(PANEL)))
            joined = vectors.join(builder.load(even), builder.load(odd), bfloat)
            vectors.store(joined, builder.gep(outputs.data, [offset]))
        return context.get_dummy_value()

    return types.void(panels, inputs, outputs, types.int64, types.int64, count), emit


@njit(parallel=True, nogil=True, cache=True)
def _multiply(panels: Any, inputs: Any, outputs: Any) -> None:
    tokens, depth = inputs.shape
    block = max(_BLOCK_BYTES // (4 * depth * _TILE), 4) * _TILE
    for start in range(0, tokens, block):
        end = min(start + block, tokens)
        for panel in prange(len(panels)):
            token = start
            while token + _TILE <= end:
                _tile(panels, inputs, outputs, panel, token, _TILE)
                token += _TILE
            if token + 4 <= end:
                _tile(panels, inputs, outputs, panel, token, 4)
                token += 4
            if token + 2 <= end:
                _tile(panels, inputs, outputs, panel, token, 2)
                token += 2
            if token < end:
                _tile(panels, inputs, outputs, panel, token, 1)


@njit(parallel=True, nogil=True, cache=True)
def _transpose_panels(panels: Any) -> None:
    for index in prange(len(panels)):
        panel = panels[index]
        rows = panel.copy().reshape(PANEL, -1)
        for column in range(len(panel)):
            for row in range(PANEL):
                panel[column, row] = rows[row, column]


def pack(weights: NDArray[Any]) -> NDArray[Any]:
    """Turn [rows, depth] into [panels, depth, PANEL]. Whole panels are rewritten in place, to save memory."""
    if missing := -len(weights) % PANEL:
        weights = np.pad(weights, ((0, missing), (0, 0)))
    panels = np.ascontiguousarray(weights).reshape(-1, weights.shape[1], PANEL)
    with _POOL:
        _transpose_panels(panels.view(np.uint16))
    return panels


def gather(panels: NDArray[Any], rows: NDArray[np.int64]) -> NDArray[Any]:
    """The given rows of the matrix that was packed."""
    return panels[rows // PANEL, :, rows % PANEL]


def matmul(panels: NDArray[Any], inputs: NDArray[np.float32]) -> NDArray[np.float32]:
    """`inputs @ weights.T`, padded to whole panels. A token's result does not depend on the others."""
    if inputs.shape[1] != panels.shape[1]:
        raise ValueError(f"cannot multiply {inputs.shape[1]} inputs by weights that take {panels.shape[1]}")
    outputs = np.empty((len(inputs), len(panels) * PANEL), np.float32)
    with _POOL:
        _multiply(panels, np.ascontiguousarray(inputs, np.float32), outputs)
    return outputs


def use_threads(count: int) -> int:
    """Give the calling thread's kernels this many threads, at most one a core that the process may use."""
    # With OpenMP, Numba and torch share one pool of spinning threads. Two pools would fight over the cores.
    numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
    return int(numba.get_num_threads())
