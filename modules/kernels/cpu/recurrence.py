"""RWKV's token shift and WKV recurrences, over a pool of states.

The pool is [slot, layer, values]: the last input of the time mix, that of the channel mix, and then the WKV state. The
state after a token is written to a new slot, if the plan has one for it, so no state is ever changed.
"""

from typing import Any, Final

import numpy as np

from modules.kernels.cpu.compiling import VECTOR_MATH, compiled
from modules.kernels.cpu.maths import copy, exp, sigmoid, standardise
from modules.kernels.cpu.steps import step

_F: Final = np.float32
HEAD_EPSILON: Final = 64e-5
SLOWEST_DECAY: Final = _F(-0.606531)  # the square root of 1 / e, to the digits that RWKV-7 was defined with


@step()
def token_shift(
    sequence: int, rows: Any, mixes: Any, pool: Any, layer: int, which: int, slices: Any, target_slots: Any, out: Any
) -> None:
    """Interpolate each token towards the one before it, once for each row of `mixes`."""
    (first, count, slot), width = slices[sequence], rows.shape[1]
    place = slice(which * width, (which + 1) * width)
    for token in range(first, first + count):
        row, before = rows[token], rows[token - 1] if token > first else pool[slot, layer, place]
        for index in range(len(mixes)):
            for at in range(width):
                out[index, token, at] = row[at] + (before[at] - row[at]) * mixes[index, at]
        if target_slots[token] >= 0:
            copy(row, pool[target_slots[token], layer, place])


@step()
def wkv_4(
    sequence: int, rows: Any, vectors: Any, pool: Any, layer: int, slices: Any, target_slots: Any, out: Any
) -> None:
    """Run RWKV-4's WKV: a weighted average, kept relative to its largest exponent. An empty state has the total 0."""
    (receptances, keys, values), decay, bonus = rows, vectors[0], vectors[1]
    (first, count, slot), width = slices[sequence], keys.shape[1]
    state = pool[slot, layer, 2 * width :].copy()
    sums, totals, peaks = state[:width], state[width : 2 * width], state[2 * width :]
    for token in range(first, first + count):
        for at in range(width):
            key, value, peak = keys[token, at], values[token, at], peaks[at] if totals[at] else _F(-1e30)
            top = max(peak, bonus[at] + key)
            old, new = exp(peak - top), exp(bonus[at] + key - top)
            average = (old * sums[at] + new * value) / (old * totals[at] + new)
            out[token, at] = sigmoid(receptances[token, at]) * average
            peak -= exp(decay[at])
            top = max(peak, key)
            old, new = exp(peak - top), exp(key - top)
            sums[at], totals[at], peaks[at] = old * sums[at] + new * value, old * totals[at] + new, top
        if target_slots[token] >= 0:
            copy(state, pool[target_slots[token], layer, 2 * width :])


@step()
def wkv_in_heads(
    task: int, rows: Any, vectors: Any, heads: int, pool: Any, layer: int, slices: Any, target_slots: Any, out: Any
) -> None:
    """Run one head over one sequence: RWKV-6's if `rows` has five arrays, else RWKV-7's. A state is [key, value]."""
    (head, sequence), size = divmod(task, len(slices)), out.shape[1] // heads
    (first, count, slot), start = slices[sequence], 2 * out.shape[1] + head * size * size
    place, part = slice(start, start + size * size), slice(head * size, (head + 1) * size)
    state, work = np.empty((size, size), _F), np.empty((5, size), _F)
    copy(pool[slot, layer, place], state.ravel())
    for token in range(first, first + count):
        if len(rows) == 5:
            _step_6(rows, token, part, vectors, state, work, out[token, part])
        else:
            _step_7(rows, token, part, vectors, state, work, out[token, part])
        if target_slots[token] >= 0:
            copy(state.ravel(), pool[target_slots[token], layer, place])


@compiled(math=VECTOR_MATH)
def _step_6(rows: Any, token: int, part: Any, vectors: Any, state: Any, work: Any, out: Any) -> None:
    receptance, key, value = rows[0][token, part], rows[1][token, part], rows[2][token, part]
    gate, decay_offset, decay, read = rows[3][token, part], rows[4][token, part], work[0], work[1]
    base, bonus, current = vectors[2, part], vectors[3, part], _F(0)
    for at in range(len(out)):
        decay[at] = exp(-exp(base[at] + decay_offset[at]))
        current += receptance[at] * bonus[at] * key[at]
    for at in range(len(out)):
        read[at] = current * value[at]
    for row in range(len(out)):
        weight, kept, added = receptance[row], decay[row], key[row]
        for at in range(len(out)):
            read[at] += weight * state[row, at]
            state[row, at] = kept * state[row, at] + added * value[at]
    standardise(read, vectors[0, part], vectors[1, part], HEAD_EPSILON, out)
    for at in range(len(out)):
        out[at] *= gate[at] * sigmoid(gate[at])


@compiled(math=VECTOR_MATH)
def _step_7(rows: Any, token: int, part: Any, vectors: Any, state: Any, work: Any, out: Any) -> None:
    receptance, key, value = rows[0][token, part], rows[1][token, part], rows[2][token, part]
    gate, decay, rate = rows[3][token, part], rows[4][token, part], rows[-1][token, part]
    removal_scale, key_scale, bonus = vectors[2, part], vectors[3, part], vectors[4, part]
    removal, added, kept, recalled, read = work[0], work[1], work[2], work[3], work[4]
    length = current = _F(0)
    for at in range(len(out)):
        removal[at] = key[at] * removal_scale[at]
        length += removal[at] * removal[at]
    for at in range(len(out)):
        added[at] = key[at] * (_F(1) + (rate[at] - _F(1)) * key_scale[at])
        current += receptance[at] * added[at] * bonus[at]
    for at in range(len(out)):
        kept[at] = exp(SLOWEST_DECAY * decay[at])
        recalled[at] = read[at] = 0
    inverse = _F(1) / max(length, _F(1e-24))
    for row in range(len(out)):
        weight = removal[row] * inverse
        for at in range(len(out)):
            recalled[at] += weight * state[row, at]
    for row in range(len(out)):
        weight, keeping, adding, removing = receptance[row], kept[row], added[row], removal[row] * rate[row]
        for at in range(len(out)):
            state[row, at] = new = keeping * state[row, at] + adding * value[at] - removing * recalled[at]
            read[at] += weight * new
    standardise(read, vectors[0, part], vectors[1, part], HEAD_EPSILON, out)
    for at in range(len(out)):
        out[at] = (out[at] + current * value[at]) * gate[at]
