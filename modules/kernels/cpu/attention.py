"""Rotary attention over a pool of blocks.

The pool is [block, layer, key head, keys or values, BLOCK * padded head size]. Both are laid out as panels: keys in
panels of positions, and values in panels of dimensions. So both products are `multiply_panel`. The blocks are dealt to
a fixed number of strands, which threads can share, and a query meets each strand's in order. So its result does not
depend on the threads, on how the prompt was chunked, or on what else is in the batch.
"""

from typing import Any, Final

import numpy as np
from numba import prange

from modules.kernels.cpu.compiling import VECTOR_MATH, compiled
from modules.kernels.cpu.panel import multiply_panel
from modules.kernels.cpu.rows import exp, normalise
from modules.kernels.cpu.vectors import PANEL, largest, narrowed

BLOCK: Final = 64
SPAN: Final = 24  # tokens whose queries share one pass over the cache
_STRANDS: Final = 4
_F: Final = np.float32
_MASKED, _NOTHING_YET = _F(-1e30), _F(-1e29)


def pool_shape(layers: int, key_heads: int, head_size: int) -> tuple[int, ...]:
    """Of one block."""
    return layers, key_heads, 2, BLOCK * (head_size + -head_size % PANEL)


@compiled()
def attend(
    qkv: Any,
    norms: Any,
    epsilon: float,
    window: int,
    pool: Any,
    layer: int,
    cos: Any,
    sin: Any,
    slots: Any,
    spans: Any,
    tables: Any,
) -> Any:
    """`norms` is the queries' and the keys', or empty. The last five are an `AttentionPlan`."""
    size, key_heads = 2 * cos.shape[1], pool.shape[2]
    heads = qkv.reshape(len(qkv), -1, size)
    group = heads.shape[1] // key_heads - 2
    strands = min(_STRANDS, tables.shape[1])  # any others would be empty
    mixed = np.empty((key_heads, strands, len(qkv) * group, pool.shape[4] // BLOCK), _F)
    peaks, totals = np.empty(mixed.shape[:3], _F), np.empty(mixed.shape[:3], _F)
    _in_parallel(heads, norms, epsilon, window, pool, layer, cos, sin, slots, spans, tables, mixed, peaks, totals)
    return _join_strands(mixed, peaks, totals, group, size)


@compiled(parallel=True)
def _in_parallel(heads: Any, norms: Any, epsilon: float, window: int, pool: Any, layer: int, *arrays: Any) -> None:
    cos, sin, slots, spans, tables, mixed, peaks, totals = arrays
    key_heads, strands = peaks.shape[:2]
    for item in prange(key_heads * len(heads)):
        head, token = divmod(np.int64(item), len(heads))
        _rotate_and_store(heads[token], head, norms, epsilon, cos[token], sin[token], pool, layer, slots[token])
    for item in prange(key_heads * strands * len(spans)):
        which, index = divmod(np.int64(item), len(spans))
        head, strand = divmod(which, strands)
        own = (mixed[head, strand], peaks[head, strand], totals[head, strand])
        _attend_span(heads, pool, layer, window, head, strand, spans[index], tables[spans[index, 3]], own)


@compiled()
def _rotate_and_store(
    heads: Any, key_head: int, norms: Any, epsilon: float, cos: Any, sin: Any, pool: Any, layer: int, slot: int
) -> None:
    """One key head of one token, with its queries. `heads` is [query, key and value heads, size]."""
    key_heads, size, half = pool.shape[2], heads.shape[1], len(cos)
    group = len(heads) // key_heads - 2
    key, value = heads[group * key_heads + key_head], heads[(group + 1) * key_heads + key_head]
    for index in range(group + 1):
        head, scale = (heads[key_head * group + index], _F(size**-0.5)) if index < group else (key, _F(1))
        if len(norms):
            normalise(head, norms[:size] if index < group else norms[size:], epsilon, head)
        low, high = head[:half], head[half:]
        for d in range(half):
            low[d], high[d] = (low[d] * cos[d] - high[d] * sin[d]) * scale, (high[d] * cos[d] + low[d] * sin[d]) * scale
    block, place = divmod(slot, BLOCK)
    keys, values = pool[block, layer, key_head, 0], pool[block, layer, key_head, 1]
    for d in range(size):
        keys[(place // PANEL * size + d) * PANEL + place % PANEL] = narrowed(key[d], pool)
        values[(d // PANEL * BLOCK + place) * PANEL + d % PANEL] = narrowed(value[d], pool)


@compiled()
def _attend_span(
    heads: Any, pool: Any, layer: int, window: int, key_head: int, strand: int, span: Any, table: Any, sums: Any
) -> None:
    (_, layers, key_heads, _, extent), (first, count, position, _) = pool.shape, span
    size, padded, group = heads.shape[2], extent // BLOCK, heads.shape[1] // key_heads - 2
    rows, end, own = count * group, position + count, slice(first * group, (first + count) * group)
    mixed, peaks, totals = sums[0][own], sums[1][own], sums[2][own]
    work = np.empty(rows * (size + BLOCK), _F)
    queries, scores = work[: rows * size].reshape(rows, size), work[rows * size :].reshape(rows, BLOCK)
    for row in range(rows):
        peaks[row], totals[row], query = _NOTHING_YET, 0, heads[first + row // group, key_head * group + row % group]
        for d in range(size):
            queries[row, d] = query[d]
        for d in range(padded):
            mixed[row, d] = 0

    oldest, last = max(position - window + 1, 0) // BLOCK, (end - 1) // BLOCK
    for index in range(oldest + (strand - oldest) % _STRANDS, last + 1, _STRANDS):
        start = index * BLOCK
        filled = min(end - start, BLOCK)
        keys = ((table[index] * layers + layer) * key_heads + key_head) * 2 * extent
        following = table[index + _STRANDS if index + _STRANDS <= last else min(strand + 1, last)]
        next_keys = (following - table[index]) * layers * key_heads * 2 * extent - extent
        for at in range(0, filled, PANEL):
            multiply_panel((pool, keys + at * size, extent), (queries, 0, size), (scores, at, BLOCK), rows, size, False)
        for row in range(rows):
            seen = position + row // group + 1 - start
            _weigh(scores, mixed, peaks, totals, row, seen - window, seen)
        for at in range(0, padded, PANEL):
            values = (pool, keys + extent + at * BLOCK, next_keys)
            multiply_panel(values, (scores, 0, BLOCK), (mixed, at, padded), rows, filled, True)


@compiled(math=VECTOR_MATH)
def _weigh(scores: Any, mixed: Any, peaks: Any, totals: Any, row: int, low: int, high: int) -> None:
    """One block of a running softmax. Only the keys from `low` to `high` count."""
    if low > 0 or high < BLOCK:
        for key in range(BLOCK):
            scores[row, key] = scores[row, key] if low <= key < high else _MASKED
    peak = max(peaks[row], largest(scores[row], BLOCK))
    if peak > peaks[row]:
        fade = exp(peaks[row] - peak)
        peaks[row] = peak
        totals[row] *= fade
        for d in range(mixed.shape[1]):
            mixed[row, d] *= fade
    total = _F(0)
    for key in range(BLOCK):
        scores[row, key] = weight = exp(scores[row, key] - peak)
        total += weight
    totals[row] += total


@compiled()
def _join_strands(mixed: Any, peaks: Any, totals: Any, group: int, size: int) -> Any:
    key_heads, strands, rows = peaks.shape
    out = np.zeros((rows // group, key_heads, group, size), _F)
    for head in range(key_heads):
        for row in range(rows):
            peak, total, result = _NOTHING_YET, _F(0), out[row // group, head, row % group]
            for strand in range(strands):
                peak = max(peak, peaks[head, strand, row])
            for strand in range(strands):
                peaks[head, strand, row] = exp(peaks[head, strand, row] - peak)
                total += peaks[head, strand, row] * totals[head, strand, row]
            for strand in range(strands):
                share = peaks[head, strand, row] / total
                for d in range(size):
                    result[d] += share * mixed[head, strand, row, d]
    return out.reshape(len(out), -1)
