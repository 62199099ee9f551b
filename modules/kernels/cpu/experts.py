"""A mixture of experts. Tokens are sorted by expert, so each chosen expert is read once, and no other at all.

A token's result does not depend on the others in its batch.
"""

from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from modules.kernels.cpu import rows as row_ops
from modules.kernels.cpu.maths import exp
from modules.kernels.cpu.matmul import PanelMatrix, multiply_panels
from modules.kernels.cpu.steps import step
from modules.kernels.cpu.tape import Stream
from modules.kernels.cpu.vectors import PANEL
from modules.kernels.formats.contract import Floats
from modules.kernels.ops import Experts
from modules.kernels.plans import HostArray


def route(
    stream: Stream, logits: Floats, used: int, renormalises: bool, scales: Floats | None
) -> tuple[NDArray[np.int64], Floats]:
    """Compute `Ops.route`."""
    chosen, weights = stream.empty((len(logits), used), np.int64), stream.empty((len(logits), used))
    scales = np.ones(logits.shape[1], np.float32) if scales is None else scales
    stream.launch(_route, len(logits), logits, renormalises, scales, chosen, weights)
    return chosen, weights


def mix_experts(
    stream: Stream, rows: Floats, chosen: NDArray[np.int64], weights: Floats, experts: Experts[HostArray]
) -> Floats:
    """Compute `Ops.mix_experts`."""
    tokens, count = len(rows), experts.number
    places, sources = stream.empty(chosen.shape, np.int64), stream.empty((chosen.size,), np.int64)
    groups = stream.empty((min(count, chosen.size), 3), np.int64)
    stream.launch(_sort_by_expert, min(tokens, 1), chosen, count, groups, sources, places)
    gate, up, down = cast(tuple[PanelMatrix, ...], experts[:3])
    projected = _project(stream, row_ops.take(stream, rows, sources), (gate, up), experts.gate_up_bias, groups, count)
    outputs = _project(
        stream, row_ops.glu(stream, projected, experts.activation), (down,), experts.down_bias, groups, count
    )
    stream.launch(_combine, tokens, outputs, places, weights, mixed := stream.empty(rows.shape))
    return mixed


def _project(
    stream: Stream,
    rows: Floats,
    matrices: tuple[PanelMatrix, ...],
    bias: Floats | None,
    groups: NDArray[np.int64],
    count: int,
) -> Floats:
    """Multiply each group of rows by its expert's part of each matrix, and return the results side by side."""
    width, inputs = matrices[0].rows // count, {}
    outputs = stream.empty((len(rows), width * len(matrices)))
    for index, matrix in enumerate(matrices):
        format, run, scales = matrix.format, matrix.least_run, matrix.column_scales
        if (format, id(scales)) not in inputs:
            inputs[format, id(scales)] = format.prepare_inputs(stream, rows, scales)
        panels = matrix.panels.reshape(count, width // PANEL, *matrix.panels.shape[1:])
        arguments = (panels, run, inputs[format, id(scales)], groups, outputs, index * width)
        stream.launch(_grouped_matmul, len(groups) * -(-panels.shape[1] // run), *arguments, format=format)
    if bias is not None:
        stream.launch(_add_bias, len(groups), bias, groups, outputs)
    return outputs


@step()
def _route(token: int, logits: Any, renormalises: bool, scales: Any, chosen: Any, weights: Any) -> None:
    """Choose a token's experts, the likeliest first."""
    left, total = logits[token].copy(), np.float32(0)
    peak = left.max()
    for choice in range(chosen.shape[1]):
        chosen[token, choice] = expert = left.argmax()
        weights[token, choice], left[expert] = exp(left[expert] - peak), -np.inf
        total += weights[token, choice]
    for expert in range(0 if renormalises else len(left)):
        total += exp(left[expert] - peak)
    for choice in range(chosen.shape[1]):
        weights[token, choice] = weights[token, choice] / total * scales[chosen[token, choice]]


@step()
def _sort_by_expert(_: int, chosen: Any, count: int, groups: Any, sources: Any, places: Any) -> None:
    """Give each choice a row. A group is an expert, its first row and its end. The groups that are left are empty."""
    starts, found = np.zeros(count + 1, np.int64), 0
    for expert in chosen.flat:
        starts[expert + 1] += 1
    groups[:] = 0
    for expert in range(count):
        starts[expert + 1] += starts[expert]
        if starts[expert + 1] > starts[expert]:
            groups[found, 0], groups[found, 1], groups[found, 2] = expert, starts[expert], starts[expert + 1]
            found += 1
    for token in range(len(chosen)):
        for choice, expert in enumerate(chosen[token]):
            places[token, choice], sources[starts[expert]] = starts[expert], token
            starts[expert] += 1


@step()
def _grouped_matmul(
    task: int, format: Any, panels: Any, run: int, inputs: Any, groups: Any, outputs: Any, first: int
) -> None:
    group, which_run = divmod(task, -(-panels.shape[1] // run))
    expert, rows, start = groups[group, 0], slice(groups[group, 1], groups[group, 2]), which_run * run
    if rows.stop:
        own = panels[expert][start : start + run]
        multiply_panels(format, own, inputs[rows], outputs[rows], first + start * PANEL, False)


@step()
def _add_bias(group: int, bias: Any, groups: Any, outputs: Any) -> None:
    own = bias[groups[group, 0]]
    for row in range(groups[group, 1], groups[group, 2]):
        for at in range(len(own)):
            outputs[row, at] += own[at]


@step()
def _combine(token: int, outputs: Any, places: Any, weights: Any, mixed: Any) -> None:
    total = mixed[token]
    total[:] = 0
    for choice in range(places.shape[1]):
        weight, output = weights[token, choice], outputs[places[token, choice]]
        for at in range(len(total)):
            total[at] += weight * output[at]
