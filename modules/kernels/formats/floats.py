"""The exact formats: float32, bfloat16 and float16. A panel is [column, PANEL], and its inputs are float32."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Final

import numpy as np
import torch
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from modules.kernels.cpu.arena import CACHE_LINE, aligned_empty
from modules.kernels.cpu.compiling import compiled
from modules.kernels.cpu.steps import step
from modules.kernels.cpu.tape import EAGER, Stream
from modules.kernels.cpu.vectors import F32, I8, I16, I32, I64, LANES, PANEL, Vectors
from modules.kernels.formats.contract import Allocate, Floats, Panels, Tile, WeightFormat

_UNROLL: Final = 4


class FloatFormat(WeightFormat):
    """Weights that keep their values. NumPy has no bfloat16 and Numba no float16, so those are stored as integers."""

    torch_dtype: torch.dtype

    @abstractmethod
    def emit_load(self, vectors: Vectors, pointer: ir.Value) -> list[ir.Value]:
        """Emit the unpacking of PANEL weights to two float32 vectors."""

    @abstractmethod
    def emit_widen(self, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        """Emit the conversion of one weight to float32."""

    @abstractmethod
    def emit_narrow(self, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        """Emit the rounding of one float32 to this format."""

    def to_numpy(self, tensor: torch.Tensor) -> NDArray[Any]:
        """Return a tensor's values in this format, without a copy if they already are."""
        stored = getattr(torch, np.dtype(self.dtype).name)
        return tensor.detach().to(self.torch_dtype).contiguous().view(stored).numpy()

    def repack(self, parts: Sequence[torch.Tensor], allocate: Allocate | None) -> Panels:
        """Stack the parts by rows, as panels. Without `allocate`, a single part may be rewritten in place."""
        arrays = list(map(self.to_numpy, parts))
        rows, columns = sum(map(len, arrays)), arrays[0].shape[1]
        if allocate is None and len(arrays) == 1 and rows % PANEL == 0:
            stacked = arrays[0]
        else:
            stacked = (allocate or aligned_empty)((rows + -rows % PANEL, columns), self.dtype)
            np.concatenate(arrays, out=stacked[:rows])
            stacked[rows:] = 0
        panels = stacked.reshape(-1, columns, PANEL)
        EAGER.launch(_transpose_panel, len(panels), panels)
        return panels

    def prepare_inputs(self, stream: Stream, inputs: Floats, column_scales: Floats | None) -> Floats:
        return inputs

    def emit_loop(self, vectors: Vectors, tile: Tile, depth: ir.Value) -> None:
        builder, prefetch_at = vectors.builder, tile.prefetch_path(vectors, depth, PANEL)

        def add_column(column: ir.Value, starts_line: bool) -> None:
            pointer = vectors.at(tile.weights, column, PANEL)
            if starts_line:
                vectors.prefetch(prefetch_at(column))
            halves = self.emit_load(vectors, pointer)
            for source, totals in zip(tile.inputs, tile.sums, strict=True):
                value = vectors.broadcast(vectors.at(source, column), vectors.floats)
                for half, total in zip(halves, totals, strict=True):
                    vectors.accumulate(total, half, value)

        unrolled = builder.and_(depth, I64(-_UNROLL))
        with cgutils.for_range_slice(builder, I64(0), unrolled, I64(_UNROLL)) as (column, _):
            for ahead in range(_UNROLL):
                add_column(builder.add(column, I64(ahead)), ahead * PANEL * self.bits // 8 % CACHE_LINE == 0)
        with cgutils.for_range_slice(builder, unrolled, depth, I64(1)) as (column, _):
            add_column(column, starts_line=False)

    def dequantise(self, panels: Panels, column_scales: Floats | None, rows: NDArray[np.int64]) -> Floats:
        picked: Floats = _gather(self, panels, rows)
        return picked


class Float32(FloatFormat):
    name, bits, dtype, torch_dtype, interleave = "float32", 32, np.float32, torch.float32, LANES

    def emit_load(self, vectors: Vectors, pointer: ir.Value) -> list[ir.Value]:
        return [vectors.load(start, vectors.floats) for start in (pointer, vectors.at(pointer, LANES))]

    def emit_widen(self, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        return value

    def emit_narrow(self, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        return value


class BFloat16(FloatFormat):
    name, bits, dtype, torch_dtype, interleave = "bfloat16", 16, np.uint16, torch.bfloat16, 4

    def emit_load(self, vectors: Vectors, pointer: ir.Value) -> list[ir.Value]:
        # Shuffle zeros in, because a shift and a mask would compete with the FMAs for execution ports.
        shorts, zeros = vectors.load(pointer, vectors.shorts), vectors.shorts(0)
        padded = ([at for row in half for at in (row, PANEL + row)] for half in self.halves())
        return [vectors.builder.bitcast(vectors.shuffle(zeros, shorts, lanes), vectors.floats) for lanes in padded]

    def emit_widen(self, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        return builder.bitcast(builder.shl(builder.zext(value, I32), I32(16)), F32)

    def emit_narrow(self, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        return builder.trunc(builder.lshr(builder.add(builder.bitcast(value, I32), I32(0x8000)), I32(16)), I16)


class Float16(FloatFormat):
    name, bits, dtype, torch_dtype, interleave = "float16", 16, np.int16, torch.float16, LANES

    def emit_load(self, vectors: Vectors, pointer: ir.Value) -> list[ir.Value]:
        return [vectors.load_halves(start) for start in (pointer, vectors.at(pointer, LANES))]

    def emit_widen(self, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        return builder.fpext(builder.bitcast(value, ir.HalfType()), F32)

    def emit_narrow(self, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        return builder.bitcast(builder.fptrunc(value, ir.HalfType()), I16)


class Int8Levels(FloatFormat):
    """Whole numbers, for a KV cache that keeps their scales beside them."""

    name, bits, dtype, torch_dtype, interleave = "int8_levels", 8, np.int8, torch.int8, LANES

    def emit_load(self, vectors: Vectors, pointer: ir.Value) -> list[ir.Value]:
        halves = (vectors.load(start, ir.VectorType(I8, LANES)) for start in (pointer, vectors.at(pointer, LANES)))
        return [vectors.builder.sitofp(half, vectors.floats) for half in halves]

    def emit_widen(self, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        return builder.sitofp(value, F32)

    def emit_narrow(self, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        return builder.fptosi(Vectors(builder).call("llvm.rint.f32", F32, value), I8)


FLOAT32: Final = Float32()
BFLOAT16: Final = BFloat16()
FLOAT16: Final = Float16()
INT8_LEVELS: Final = Int8Levels()


@intrinsic
def widened(_: Any, format: Any, value: Any) -> Any:
    """Return one stored weight as float32. For kernels."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> Any:
        return format.kind().emit_widen(builder, arguments[1])

    return types.float32(format, value), emit


@intrinsic
def narrowed(_: Any, format: Any, value: Any) -> Any:
    """Return a float32 rounded to a format, as that stores it. For kernels."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> Any:
        return format.kind().emit_narrow(builder, arguments[1])

    return from_dtype(format.kind.dtype)(format, types.float32), emit


@compiled()
def _gather(format: Any, panels: Any, rows: Any) -> Any:
    out = np.empty((len(rows), panels.shape[1]), np.float32)
    for index, row in enumerate(rows):
        for column in range(panels.shape[1]):
            out[index, column] = widened(format, panels[row // PANEL, column, row % PANEL])
    return out


@step()
def _transpose_panel(index: int, panels: Any) -> None:
    panel = panels[index]
    rows = panel.copy().reshape(PANEL, -1)
    for column in range(len(panel)):
        for row in range(PANEL):
            panel[column, row] = rows[row, column]
