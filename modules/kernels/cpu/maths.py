"""Functions that kernels share, written so that they vectorise."""

from typing import Any, Final

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from modules.kernels.cpu.compiling import VECTOR_MATH, compiled

_F: Final = np.float32
_LN2_HIGH, _LN2_LOW = _F(0.693359375), _F(-2.12194440e-4)  # the first times a small integer is exact


@intrinsic
def _power_of_two(_: Any, exponent: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> Any:
        word = ir.IntType(32)
        biased = builder.add(builder.fptosi(arguments[0], word), word(127))
        return builder.bitcast(builder.shl(biased, word(23)), ir.FloatType())

    return types.float32(types.float32), emit


@compiled(math=frozenset({"contract"}))
def exp(value: Any) -> Any:
    """Return e to this power within a rounding error, or 0 below -87. A loop over libm's would not vectorise."""
    bounded = min(max(value, _F(-87)), _F(88))
    exponent = np.rint(bounded * _F(1.442695041))
    rest = bounded - exponent * _LN2_HIGH - exponent * _LN2_LOW
    series = _F(1 / 24) + rest * (_F(1 / 120) + rest * (_F(1 / 720) + rest * _F(1 / 5040)))
    series = _F(1) + rest * (_F(1) + rest * (_F(1 / 2) + rest * (_F(1 / 6) + rest * series)))
    return _F(0) if value < _F(-87) else series * _power_of_two(exponent)


@compiled(math=frozenset({"contract"}))
def sigmoid(value: Any) -> Any:
    return _F(1) / (_F(1) + exp(-value))


@compiled(math=frozenset({"contract"}))
def softcapped(value: Any, cap: Any) -> Any:
    """Return `cap * tanh(value / cap)`."""
    return cap * (_F(2) * sigmoid(_F(2) / cap * value) - _F(1))


@compiled(math=VECTOR_MATH)
def dot(left: Any, right: Any) -> Any:
    total = _F(0)
    for index in range(len(left)):
        total += left[index] * right[index]
    return total


@compiled(math=VECTOR_MATH)
def inverse_rms(row: Any, epsilon: float) -> Any:
    return _F(1 / np.sqrt(dot(row, row) / len(row) + epsilon))


@compiled(math=VECTOR_MATH)
def normalise(row: Any, weight: Any, epsilon: float, out: Any) -> None:
    """Write the RMS norm of one row."""
    scale = inverse_rms(row, epsilon)
    for index in range(len(row)):
        out[index] = row[index] * scale * weight[index]


@compiled(math=VECTOR_MATH)
def standardise(row: Any, weight: Any, bias: Any, epsilon: float, out: Any) -> None:
    """Write the layer norm of one row."""
    total = squares = _F(0)
    for index in range(len(row)):
        total += row[index]
    mean = total / _F(len(row))
    for index in range(len(row)):
        squares += (row[index] - mean) * (row[index] - mean)
    scale = _F(1 / np.sqrt(squares / len(row) + epsilon))
    for index in range(len(row)):
        out[index] = (row[index] - mean) * scale * weight[index] + bias[index]


@compiled()
def copy(source: Any, target: Any) -> None:
    """Copy in a loop, because Numba's slice assignment does not vectorise."""
    for at in range(len(source)):
        target[at] = source[at]
