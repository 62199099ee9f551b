"""Ops that work on each row by itself: norms, activations and arithmetic."""

from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from modules.kernels.cpu.compiling import compiled
from modules.kernels.cpu.maths import normalise, sigmoid, standardise
from modules.kernels.cpu.steps import Step, step
from modules.kernels.cpu.tape import Stream

CHUNK: Final = 2048  # columns in a task
_GELU_SLOPE, _GELU_CUBIC = np.float32(2 * (2 / np.pi) ** 0.5), np.float32(0.044715)  # its tanh, as a sigmoid
_Floats = NDArray[np.float32]


def chunks(rows: _Floats) -> int:
    """Return the tasks of a step that shares out both rows and columns."""
    return len(rows) * len(range(0, rows.shape[1], CHUNK))


@compiled()
def chunk_of(task: int, rows: Any) -> Any:
    """Return such a task's row, and its slice of the columns."""
    row, index = divmod(task, -(-rows.shape[1] // CHUNK))
    return row, slice(index * CHUNK, min((index + 1) * CHUNK, rows.shape[1]))


def by_rows(stream: Stream, kernel: Step, rows: _Floats, *arguments: object) -> _Floats:
    """Launch a step with a task for each row, and return its result, which has the shape of `rows`."""
    out = stream.empty(rows.shape)
    stream.launch(kernel, len(rows), rows, *arguments, out)
    return out


def contiguous(stream: Stream, rows: _Floats) -> _Floats:
    if rows.flags.c_contiguous:
        return rows
    place(stream, rows, out := stream.empty(rows.shape), 0, add=False)
    return out


def place(stream: Stream, rows: _Floats, out: _Floats, first: int, add: bool) -> None:
    """Write the rows to the columns of `out` from `first` on, or add them. One row serves for all."""
    stream.launch(_place, len(out), rows, out, first, add)


def gate(stream: Stream, kernel: Step, rows: _Floats) -> _Floats:
    """Return `activation(gates) * values`, where each row is its gates and then its values."""
    out = stream.empty((len(rows), rows.shape[1] // 2))
    stream.launch(kernel, chunks(out), rows, out)
    return out


def take(stream: Stream, rows: _Floats, indices: NDArray[np.int64]) -> _Floats:
    out = stream.empty((len(indices), rows.shape[1]))
    stream.launch(_take, len(out), rows, indices, out)
    return out


@step()
def _place(row: int, rows: Any, out: Any, first: int, add: bool) -> None:
    source, target = rows[row % len(rows)], out[row, first:]
    for at in range(len(source)):
        target[at] = target[at] + source[at] if add else source[at]


@compiled()
def _gated_parts(task: int, rows: Any, out: Any) -> Any:
    row, part = chunk_of(task, out)
    return rows[row, part], rows[row, out.shape[1] :][part], out[row, part]


@step()
def geglu(task: int, rows: Any, out: Any) -> None:
    gates, values, result = _gated_parts(task, rows, out)
    for at in range(len(result)):
        x = gates[at]
        result[at] = x * sigmoid(_GELU_SLOPE * (x + _GELU_CUBIC * x * x * x)) * values[at]


@step()
def swiglu(task: int, rows: Any, out: Any) -> None:
    gates, values, result = _gated_parts(task, rows, out)
    for at in range(len(result)):
        result[at] = gates[at] * sigmoid(gates[at]) * values[at]


@step()
def _take(row: int, rows: Any, indices: Any, out: Any) -> None:
    for at in range(out.shape[1]):
        out[row, at] = rows[indices[row], at]


@step()
def rms_norm(row: int, rows: Any, weight: Any, epsilon: float, out: Any) -> None:
    normalise(rows[row], weight, epsilon, out[row])


@step()
def layer_norm(row: int, rows: Any, weight_and_bias: Any, epsilon: float, out: Any) -> None:
    standardise(rows[row], weight_and_bias[0], weight_and_bias[1], epsilon, out[row])


@step()
def sigmoids(row: int, rows: Any, out: Any) -> None:
    for at in range(out.shape[1]):
        out[row, at] = sigmoid(rows[row, at])


@step()
def tanh(row: int, rows: Any, out: Any) -> None:
    for at in range(out.shape[1]):
        out[row, at] = np.tanh(rows[row, at])


@step()
def squared_relu(row: int, rows: Any, out: Any) -> None:
    for at in range(out.shape[1]):
        out[row, at] = 0 if rows[row, at] <= 0 else rows[row, at] * rows[row, at]


@step()
def add(row: int, left: Any, right: Any, out: Any) -> None:
    for at in range(out.shape[1]):
        out[row, at] = left[row, at] + right[row, at]


@step()
def scale(row: int, rows: Any, factor: Any, out: Any) -> None:
    for at in range(out.shape[1]):
        out[row, at] = rows[row, at] * factor


@step()
def multiply(row: int, left: Any, right: Any, out: Any) -> None:
    for at in range(out.shape[1]):
        out[row, at] = left[row, at] * right[row, at]


@step()
def lerp(row: int, start: Any, end: Any, weight: Any, out: Any) -> None:
    for at in range(out.shape[1]):
        out[row, at] = start[row, at] + (end[row, at] - start[row, at]) * weight[row, at]
