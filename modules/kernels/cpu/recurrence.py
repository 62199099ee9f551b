"""RWKV's token shift and its recurrences, over a pool of states.

The pool is [slot, layer, numbers]: the last input of the time mix, that of the channel mix, and then the memory. The
state after a token is written to the slot that the plan keeps for it, if any, so no state is ever changed.
"""

from typing import Any, Final

import numpy as np
from numba import prange

from modules.kernels.cpu.compiling import VECTOR_MATH, compiled
from modules.kernels.cpu.rows import exp, sigmoid, standardise

_F: Final = np.float32
HEAD_EPSILON: Final = 64e-5
SLOWEST_DECAY: Final = _F(-0.606531)  # the square root of 1 / e, to the digits that RWKV-7 was defined with


@compiled()
def shift(rows: Any, shares: Any, pool: Any, layer: int, which: int, runs: Any, keep: Any) -> Any:
    """For each row of `shares`: every token moved that far towards the one before it."""
    width = rows.shape[1]
    out, place = np.empty((len(shares), len(rows), width), _F), slice(which * width, (which + 1) * width)
    for first, count, slot in runs:
        for token in range(first, first + count):
            row, before = rows[token], rows[token - 1] if token > first else pool[slot, layer, place]
            for index in range(len(shares)):
                for at in range(width):
                    out[index, token, at] = row[at] + (before[at] - row[at]) * shares[index, at]
            if keep[token] >= 0:
                _copy(row, pool[keep[token], layer, place])
    return out


@compiled()
def recur_4(rows: Any, vectors: Any, pool: Any, layer: int, runs: Any, keep: Any) -> Any:
    """A running average, whose weights are kept as powers of e. An empty memory has the total weight 0."""
    (receptances, keys, values), decay, bonus = rows, vectors[0], vectors[1]
    out, width = np.empty_like(keys), keys.shape[1]
    for first, count, slot in runs:
        memory = pool[slot, layer, 2 * width :].copy()
        sums, totals, peaks = memory[:width], memory[width : 2 * width], memory[2 * width :]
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
            if keep[token] >= 0:
                _copy(memory, pool[keep[token], layer, 2 * width :])
    return out


@compiled(parallel=True)
def recur_in_heads(rows: Any, vectors: Any, heads: int, pool: Any, layer: int, runs: Any, keep: Any) -> Any:
    """RWKV-6 if there are five kinds of `rows`, and else RWKV-7."""
    out = np.empty_like(rows[0])
    for item in prange(heads * len(runs)):
        head, run = divmod(np.int64(item), len(runs))
        _run_head(rows, vectors, head, out.shape[1] // heads, pool, layer, runs[run], keep, out)
    return out


@compiled()
def _run_head(
    rows: Any, vectors: Any, head: int, size: int, pool: Any, layer: int, run: Any, keep: Any, out: Any
) -> None:
    """A head's memory is [key, value]."""
    (first, count, slot), start = run, 2 * out.shape[1] + head * size * size
    place, part = slice(start, start + size * size), slice(head * size, (head + 1) * size)
    memory, work = np.empty((size, size), _F), np.empty((5, size), _F)
    _copy(pool[slot, layer, place], memory.ravel())
    for token in range(first, first + count):
        if len(rows) == 5:
            _step_6(rows, token, part, vectors, memory, work, out[token, part])
        else:
            _step_7(rows, token, part, vectors, memory, work, out[token, part])
        if keep[token] >= 0:
            _copy(memory.ravel(), pool[keep[token], layer, place])


@compiled(math=VECTOR_MATH)
def _step_6(rows: Any, token: int, part: Any, vectors: Any, memory: Any, work: Any, out: Any) -> None:
    receptance, key, value = rows[0][token, part], rows[1][token, part], rows[2][token, part]
    gate, pace, decay, read = rows[3][token, part], rows[4][token, part], work[0], work[1]
    base, bonus, own = vectors[2, part], vectors[3, part], _F(0)
    for at in range(len(out)):
        decay[at] = exp(-exp(base[at] + pace[at]))
        own += receptance[at] * bonus[at] * key[at]
    for at in range(len(out)):
        read[at] = own * value[at]
    for row in range(len(out)):
        weight, kept, added = receptance[row], decay[row], key[row]
        for at in range(len(out)):
            read[at] += weight * memory[row, at]
            memory[row, at] = kept * memory[row, at] + added * value[at]
    standardise(read, vectors[0, part], vectors[1, part], HEAD_EPSILON, out)
    for at in range(len(out)):
        out[at] *= gate[at] * sigmoid(gate[at])


@compiled(math=VECTOR_MATH)
def _step_7(rows: Any, token: int, part: Any, vectors: Any, memory: Any, work: Any, out: Any) -> None:
    receptance, key, value = rows[0][token, part], rows[1][token, part], rows[2][token, part]
    gate, decay, rate = rows[3][token, part], rows[4][token, part], rows[-1][token, part]
    removal_scale, key_scale, bonus = vectors[2, part], vectors[3, part], vectors[4, part]
    removal, added, kept, recalled, read = work[0], work[1], work[2], work[3], work[4]
    length = own = _F(0)
    for at in range(len(out)):
        removal[at] = key[at] * removal_scale[at]
        length += removal[at] * removal[at]
    for at in range(len(out)):
        added[at] = key[at] * (_F(1) + (rate[at] - _F(1)) * key_scale[at])
        own += receptance[at] * added[at] * bonus[at]
    for at in range(len(out)):
        kept[at] = exp(SLOWEST_DECAY * decay[at])
        recalled[at] = read[at] = 0
    inverse = _F(1) / max(length, _F(1e-24))
    for row in range(len(out)):
        weight = removal[row] * inverse
        for at in range(len(out)):
            recalled[at] += weight * memory[row, at]
    for row in range(len(out)):
        weight, keeping, adding, removing = receptance[row], kept[row], added[row], removal[row] * rate[row]
        for at in range(len(out)):
            memory[row, at] = new = keeping * memory[row, at] + adding * value[at] - removing * recalled[at]
            read[at] += weight * new
    standardise(read, vectors[0, part], vectors[1, part], HEAD_EPSILON, out)
    for at in range(len(out)):
        out[at] = (out[at] + own * value[at]) * gate[at]


@compiled()
def _copy(source: Any, target: Any) -> None:
    """Numba's own slice assignment does not vectorise."""
    for at in range(len(source)):
        target[at] = source[at]
