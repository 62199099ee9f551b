"""Ops that work on each row by itself: norms, activations and arithmetic."""

from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from modules.kernels.cpu.compiling import compiled
from modules.kernels.cpu.maths import normalise, sigmoid, softcapped, standardise
from modules.kernels.cpu.steps import Step, step
from modules.kernels.cpu.tape import Stream
from modules.kernels.layer_options import Glu

CHUNK: Final = 2048  # columns in a task
GELU_SLOPE, GELU_CUBIC = np.float32(2 * (2 / np.pi) ** 0.5), np.float32(0.044715)  # its tanh, as a sigmoid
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


def glu(stream: Stream, rows: _Floats, activation: Glu) -> _Floats:
    out, (kind, slope, limit) = stream.empty((len(rows), rows.shape[1] // 2)), activation
    if kind == "clamped":
        stream.launch(_clamped_swiglu, chunks(out), rows, np.float32(slope), np.float32(limit), out)
    else:
        stream.launch(_geglu if kind == "gelu" else _swiglu, chunks(out), rows, out)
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


@compiled()
def _gelu(x: Any) -> Any:
    return x * sigmoid(GELU_SLOPE * (x + GELU_CUBIC * x * x * x))


@step()
def _geglu(task: int, rows: Any, out: Any) -> None:
    gates, values, result = _gated_parts(task, rows, out)
    for at in range(len(result)):
        result[at] = _gelu(gates[at]) * values[at]


@step()
def _swiglu(task: int, rows: Any, out: Any) -> None:
    gates, values, result = _gated_parts(task, rows, out)
    for at in range(len(result)):
        result[at] = gates[at] * sigmoid(gates[at]) * values[at]


@step()
def _clamped_swiglu(task: int, rows: Any, slope: Any, limit: Any, out: Any) -> None:
    gates, values, result = _gated_parts(task, rows, out)
    for at in range(len(result)):
        gate = min(gates[at], limit)
        result[at] = gate * sigmoid(slope * gate) * (min(max(values[at], -limit), limit) + np.float32(1))


@step()
def gelu(row: int, rows: Any, out: Any) -> None:
    for at in range(out.shape[1]):
        out[row, at] = _gelu(rows[row, at])


@step()
def sigmoid_gate(row: int, rows: Any, logits: Any, out: Any) -> None:
    run = out.shape[1] // logits.shape[1]
    if run == 1:
        for at in range(out.shape[1]):
            out[row, at] = rows[row, at] * sigmoid(logits[row, at])
        return
    for index in range(logits.shape[1]):
        share, source, target = sigmoid(logits[row, index]), rows[row, index * run :], out[row, index * run :]
        for at in range(run):
            target[at] = source[at] * share


@step()
def softcap(task: int, rows: Any, cap: Any, out: Any) -> None:
    row, part = chunk_of(task, out)
    source, target = rows[row, part], out[row, part]
    for at in range(len(target)):
        target[at] = softcapped(source[at], cap)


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
