"""The recurrent layers of hybrid models: the short convolution, and the gated delta rule.

As in `recurrence.py`, the state after a token is written to a new slot, if the plan has one for it.
"""

from typing import Any, Final

import numpy as np

from modules.kernels.cpu.compiling import VECTOR_MATH, compiled
from modules.kernels.cpu.maths import copy, dot, normalise, sigmoid
from modules.kernels.cpu.panel import multiply_panel
from modules.kernels.cpu.steps import step
from modules.kernels.cpu.tape import Stream
from modules.kernels.cpu.vectors import PANEL, add_outer_product
from modules.kernels.formats.contract import Floats
from modules.kernels.formats.floats import FLOAT32
from modules.kernels.layer_options import DeltaRule
from modules.kernels.plans import HostArray, RecurrencePlan

L2_EPSILON: Final = 1e-6
_F: Final = np.float32
_COLUMNS: Final = 512  # in a task of the convolution
_AHEAD: Final = 1024  # values of a state to prefetch


def short_conv(
    stream: Stream, rows: Floats, weights: Floats, silu: bool, pool: Floats, layer: int, plan: RecurrencePlan[HostArray]
) -> Floats:
    """Compute `Ops.short_conv`."""
    out, tasks = stream.empty((len(rows), weights.shape[1])), len(plan.slices) * -(-weights.shape[1] // _COLUMNS)
    stream.launch(_short_conv, tasks, rows, weights, silu, pool, layer, *plan, out)
    return out


def delta_rule(
    stream: Stream,
    qkv: Floats,
    gates: Floats,
    rule: DeltaRule[Floats],
    pool: Floats,
    layer: int,
    plan: RecurrencePlan[HostArray],
) -> Floats:
    """Compute `Ops.delta_rule`."""
    heads = rule.decays.shape[1]
    out, tasks = stream.empty((len(qkv), heads, rule.value_size)), heads * len(plan.slices)
    stream.launch(_delta_rule, tasks, qkv, gates, tuple(rule), pool, layer, *plan, out, format=FLOAT32)
    return out.reshape(len(qkv), -1)


@step()
def _short_conv(
    task: int, rows: Any, weights: Any, silu: bool, pool: Any, layer: int, slices: Any, target_slots: Any, out: Any
) -> None:
    (index, sequence), (taps, width) = divmod(task, len(slices)), weights.shape
    (first, count, slot), start = slices[sequence], index * _COLUMNS
    size = min(_COLUMNS, width - start)
    for token in range(first, first + count):
        total, target = out[token, start : start + size], target_slots[token]
        total[:] = 0
        for tap in range(taps):
            source, weight = token - (taps - 1) + tap, weights[tap, start:]
            remembered = (taps - 1 + source - first) * width + start
            inputs = rows[source, start:] if source >= first else pool[slot, layer, remembered:]
            for at in range(size):
                total[at] += weight[at] * inputs[at]
            if tap and target >= 0:
                copy(inputs[:size], pool[target, layer, (tap - 1) * width + start :])
        if silu:
            for at in range(size):
                total[at] *= sigmoid(total[at])


@step()
def _delta_rule(
    task: int, format: Any, qkv: Any, gates: Any, rule: Any, pool: Any, layer: int, slices: Any, targets: Any, out: Any
) -> None:
    """Run one value head over one sequence. Its state is [key, value], in panels of values that fit the L1 cache."""
    (head, sequence), (_, heads, size) = divmod(task, len(slices)), out.shape
    (key_heads, key_size, _, is_tiled, decays, norm, epsilon), (first, count, slot) = rule, slices[sequence]
    key_head, own_gates = (
        head % key_heads if is_tiled else head // (heads // key_heads),
        gates.shape[1] - 2 * heads + head,
    )
    probes, factors = np.empty((count, 2, key_size), _F), np.empty((count, 3), _F)
    for at in range(count):
        _unit(qkv[first + at, (key_heads + key_head) * key_size :], 1.0, probes[at, 0])
        _unit(qkv[first + at, key_head * key_size :], key_size**-0.5, probes[at, 1])
        time = gates[first + at, own_gates + heads] + decays[1, head]
        factors[at, 0] = np.exp(-decays[0, head] * (time if time > 20 else np.log1p(np.exp(time))))
        factors[at, 1], factors[at, 2] = sigmoid(gates[first + at, own_gates]), dot(probes[at, 0], probes[at, 1])

    cells, scratch, read = key_size * PANEL, np.empty(key_size * PANEL, _F), np.empty((2, PANEL), _F)
    for column in range(0, size, PANEL):
        start = pool.shape[2] - (heads - head) * size * key_size + column * key_size
        state, values = pool[slot, layer, start : start + cells], 2 * key_heads * key_size + head * size + column
        for at in range(count):
            token, (decay, strength, overlap) = first + at, factors[at]
            multiply_panel(format, (state, 0, _AHEAD), (probes[at], 0, key_size), (read, 0, PANEL), 2, key_size, False)
            value, result = qkv[token, values:], out[token, head, column:]
            for d in range(PANEL):
                read[0, d] = change = (value[d] - decay * read[0, d]) * strength
                result[d] = decay * read[1, d] + overlap * change
            after = pool[targets[token], layer, start : start + cells] if targets[token] >= 0 else scratch
            add_outer_product(state, decay, probes[at, 0], read[0], after)
            state = after

    for token in range(first, first + count):
        result, gate = out[token, head], gates[token, gates.shape[1] - 2 * heads - (heads - head) * size :]
        normalise(result, norm, epsilon, result)
        for d in range(size):
            result[d] *= gate[d] * sigmoid(gate[d])


@compiled(math=VECTOR_MATH)
def _unit(source: Any, length: float, out: Any) -> None:
    """Write the vector that `source` begins with, scaled to a length."""
    scale = _F(length / np.sqrt(dot(source[: len(out)], source) + L2_EPSILON))
    for at in range(len(out)):
        out[at] = source[at] * scale
