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


def mix_experts(stream: Stream, rows: Floats, router_logits: Floats, experts: Experts[HostArray]) -> Floats:
    """Compute `Ops.mix_experts`."""
    (tokens, count), used = router_logits.shape, experts.used
    chosen, places = (stream.empty((tokens, used), np.int64) for _ in range(2))
    weights, sources = stream.empty((tokens, used)), stream.empty((tokens * used,), np.int64)
    groups = stream.empty((min(count, tokens * used), 3), np.int64)
    stream.launch(_route, tokens, router_logits, experts.renormalises, chosen, weights)
    stream.launch(_sort_by_expert, min(tokens, 1), chosen, count, groups, sources, places)
    gate, up, down = cast(tuple[PanelMatrix, ...], experts[:3])
    projected = _project(stream, row_ops.take(stream, rows, sources), (gate, up), groups, count)
    outputs = _project(stream, row_ops.gate(stream, row_ops.swiglu, projected), (down,), groups, count)
    stream.launch(_combine, tokens, outputs, places, weights, mixed := stream.empty(rows.shape))
    return mixed


def _project(
    stream: Stream, rows: Floats, matrices: tuple[PanelMatrix, ...], groups: NDArray[np.int64], count: int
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
    return outputs


@step()
def _route(token: int, logits: Any, renormalises: bool, chosen: Any, weights: Any) -> None:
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
        weights[token, choice] /= total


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
def _combine(token: int, outputs: Any, places: Any, weights: Any, mixed: Any) -> None:
    total = mixed[token]
    total[:] = 0
    for choice in range(places.shape[1]):
        weight, output = weights[token, choice], outputs[places[token, choice]]
        for at in range(len(total)):
            total[at] += weight * output[at]
