"""Quantise activations for the integer formats. Each row and group has its own scale, so rows stay independent."""

from typing import Any, Final, Literal

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from modules.kernels.cpu.rows import CHUNK, chunk_of, chunks
from modules.kernels.cpu.steps import step
from modules.kernels.cpu.tape import Stream
from modules.kernels.cpu.vectors import F32, I8, I16, I32, Vectors
from modules.kernels.formats.contract import Floats

_UNSCALED: Final = np.empty(0, np.float32)


class InputLayout:
    """How a format wants its inputs. A group is 32-bit words: the levels, at 8 bits a term for their sum, the scale."""

    input_bits: Literal[8, 12] = 8
    group_size = 32
    """The columns that share a scale."""
    zero_point = 0
    """What is added to the weights' levels to make them unsigned. The term is then the integer that cancels it, and
    without one it is the inputs' sum, by which a minimum is multiplied."""

    @property
    def input_peak_levels(self) -> tuple[float, ...]:
        """The levels at which a group's largest input is tried."""
        return (-128.0 if self.input_bits == 8 else -2047.0,)

    @property
    def steps(self) -> int:
        """The words of levels in a group."""
        return self.group_size // (4 if self.input_bits == 8 else 2)

    @property
    def input_words(self) -> int:
        return self.steps + (2 if self.input_bits == 8 else 1)


def quantise_inputs(
    stream: Stream, format: InputLayout, inputs: Floats, column_scales: Floats | None
) -> NDArray[np.int32]:
    """Return the inputs, times the column scales if there are any, as [row, words]."""
    (rows, columns), size, words = inputs.shape, format.group_size, format.input_words
    out = stream.empty((rows, -(-columns // size) * words), np.int32)
    scales = _UNSCALED if column_scales is None else column_scales
    stream.launch(_quantise, chunks(inputs), inputs, scales, size, words, out, format=format)
    return out


@step()
def _quantise(task: int, format: Any, inputs: Any, column_scales: Any, size: int, words: int, out: Any) -> None:
    row, part = chunk_of(task, inputs)
    values, target = inputs[row, part], out[row, part.start // size * words :]
    if len(column_scales):  # only then may the last group be partial
        scaled, scales = np.zeros(CHUNK, np.float32), column_scales[part]
        for at in range(len(values)):
            scaled[at] = values[at] * scales[at]
        values = scaled[: len(values)]
    for group in range(-(-len(values) // size)):
        _quantise_group(format, values, target, group)


@intrinsic
def _quantise_group(_: Any, format: Any, values: Any, out: Any, group: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> Any:
        vectors, layout = Vectors(builder), format.kind()
        size, is_wide = layout.group_size, layout.input_bits == 12
        source = vectors.at(context.make_array(values)(context, builder, arguments[1]).data, arguments[3], size)
        target = context.make_array(out)(context, builder, arguments[2]).data
        target = vectors.at(target, arguments[3], layout.input_words)
        levels, scale = _emit_levels(vectors, vectors.load(source, ir.VectorType(F32, size)), layout)
        vectors.store(builder.trunc(levels, ir.VectorType(I16 if is_wide else I8, size)), target)
        if is_wide:
            scale = builder.fdiv(scale, F32(256))  # each weight is unpacked into the high byte of a short
        else:
            total = vectors.reduce("add", levels)
            if layout.zero_point:
                term = builder.mul(total, I32(-layout.zero_point))
            else:
                term = builder.fmul(builder.sitofp(total, F32), scale)
            vectors.store(term, vectors.at(target, layout.steps))
        vectors.store(scale, vectors.at(target, layout.input_words - 1))
        return context.get_dummy_value()

    return types.void(format, values, out, types.int64), emit


def _emit_levels(vectors: Vectors, values: ir.Value, layout: InputLayout) -> tuple[ir.Value, ir.Value]:
    """Emit a group's levels as int32, and its scale: the one with the least squared error of those that are tried."""
    builder, floats, size = vectors.builder, values.type, values.type.count
    integers = ir.VectorType(I32, size)
    # Compared as integers with the sign last, a NaN is the largest, and so it reaches the result through the scale.
    words = builder.bitcast(values, integers)
    rotated = vectors.reduce("umax", builder.or_(builder.shl(words, integers(1)), builder.lshr(words, integers(31))))
    peak = builder.bitcast(builder.or_(builder.lshr(rotated, I32(1)), builder.shl(rotated, I32(31))), F32)
    is_tiny = builder.fcmp_unordered("<", vectors.call("llvm.fabs.f32", F32, peak), F32(1e-30))
    unit = builder.fmul(values, vectors.splat(builder.select(is_tiny, F32(0), builder.fdiv(F32(1), peak)), size))
    highest = floats(2.0 ** (layout.input_bits - 1) - 1)
    best: list[ir.Value] = []
    for peak_level in layout.input_peak_levels:
        levels = vectors.call(f"llvm.rint.v{size}f32", floats, builder.fmul(unit, floats(peak_level)))
        levels = builder.select(builder.fcmp_ordered("<", levels, highest), levels, highest)
        errors = builder.fsub(unit, builder.fmul(levels, floats(1 / peak_level)))
        tried = [vectors.fold(builder.fadd, builder.fmul(errors, errors)), levels, F32(1 / peak_level)]
        if best:
            is_better = builder.fcmp_ordered("<", tried[0], best[0])
            tried = [builder.select(is_better, *pair) for pair in zip(tried, best, strict=True)]
        best = tried
    return builder.fptosi(best[1], integers), builder.fmul(peak, best[2])
