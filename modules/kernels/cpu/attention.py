"""Paged attention with RoPE, by online softmax and split-K.

The pool is [block, layer, KV head, keys or values, BLOCK * padded head size]. Both are laid out as panels: keys in
panels of positions, and values in panels of dimensions. So both matmuls are `multiply_panel`. A sequence's blocks go
round-robin to a fixed number of splits, which threads can share, and each split visits its blocks in order. So a result
does not depend on the threads, on how the prefill was chunked, or on what else is in the batch.
"""

from typing import Any, Final

import numpy as np
from numba import prange

from modules.kernels.cpu.compiling import VECTOR_MATH, compiled
from modules.kernels.cpu.panel import multiply_panel
from modules.kernels.cpu.rows import exp, normalise
from modules.kernels.cpu.vectors import PANEL, largest
from modules.kernels.formats.floats import narrowed

BLOCK: Final = 64
SPAN: Final = 24  # tokens whose queries share one pass over the cache
_SPLITS: Final = 4
_F: Final = np.float32
_MASKED, _EMPTY_PEAK = _F(-1e30), _F(-1e29)


def block_shape(layers: int, kv_heads: int, head_size: int) -> tuple[int, ...]:
    """Return the shape of one block of the pool."""
    return layers, kv_heads, 2, BLOCK * (head_size + -head_size % PANEL)


@compiled()
def attend(
    qkv: Any,
    qk_norms: Any,
    epsilon: float,
    window: int,
    format: Any,
    pool: Any,
    layer: int,
    cos: Any,
    sin: Any,
    slots: Any,
    spans: Any,
    tables: Any,
) -> Any:
    """Compute `Ops.attend`. `qk_norms` may be empty, `format` is the pool's, and the last five are the plan."""
    size, kv_heads = 2 * cos.shape[1], pool.shape[2]
    heads = qkv.reshape(len(qkv), -1, size)
    group = heads.shape[1] // kv_heads - 2
    splits = min(_SPLITS, tables.shape[1])  # any others would be empty
    weighted = np.empty((kv_heads, splits, len(qkv) * group, pool.shape[4] // BLOCK), _F)
    peaks, totals = np.empty(weighted.shape[:3], _F), np.empty(weighted.shape[:3], _F)
    _in_parallel(
        heads, qk_norms, epsilon, window, format, pool, layer, cos, sin, slots, spans, tables, weighted, peaks, totals
    )
    return _merge_splits(weighted, peaks, totals, group, size)


@compiled(parallel=True)
def _in_parallel(
    heads: Any, qk_norms: Any, epsilon: float, window: int, format: Any, pool: Any, layer: int, *arrays: Any
) -> None:
    cos, sin, slots, spans, tables, weighted, peaks, totals = arrays
    kv_heads, splits = peaks.shape[:2]
    for item in prange(kv_heads * len(heads)):
        head, token = divmod(np.int64(item), len(heads))
        _rope_and_store(
            heads[token], head, qk_norms, epsilon, cos[token], sin[token], format, pool, layer, slots[token]
        )
    for item in prange(kv_heads * splits * len(spans)):
        which, index = divmod(np.int64(item), len(spans))
        head, split = divmod(which, splits)
        own = (weighted[head, split], peaks[head, split], totals[head, split])
        _attend_span(heads, format, pool, layer, window, head, split, spans[index], tables[spans[index, 3]], own)


@compiled()
def _rope_and_store(
    heads: Any,
    kv_head: int,
    qk_norms: Any,
    epsilon: float,
    cos: Any,
    sin: Any,
    format: Any,
    pool: Any,
    layer: int,
    slot: int,
) -> None:
    """Apply RoPE to one KV head of one token and to its queries, and cache it. `heads` is [Q, K and V heads, size]."""
    kv_heads, size, half = pool.shape[2], heads.shape[1], len(cos)
    group = len(heads) // kv_heads - 2
    key, value = heads[group * kv_heads + kv_head], heads[(group + 1) * kv_heads + kv_head]
    for index in range(group + 1):
        head, scale = (heads[kv_head * group + index], _F(size**-0.5)) if index < group else (key, _F(1))
        if len(qk_norms):
            normalise(head, qk_norms[:size] if index < group else qk_norms[size:], epsilon, head)
        low, high = head[:half], head[half:]
        for d in range(half):
            low[d], high[d] = (low[d] * cos[d] - high[d] * sin[d]) * scale, (high[d] * cos[d] + low[d] * sin[d]) * scale
    block, offset = divmod(slot, BLOCK)
    keys, values = pool[block, layer, kv_head, 0], pool[block, layer, kv_head, 1]
    for d in range(size):
        keys[(offset // PANEL * size + d) * PANEL + offset % PANEL] = narrowed(format, key[d])
        values[(d // PANEL * BLOCK + offset) * PANEL + d % PANEL] = narrowed(format, value[d])


@compiled()
def _attend_span(
    heads: Any,
    format: Any,
    pool: Any,
    layer: int,
    window: int,
    kv_head: int,
    split: int,
    span: Any,
    table: Any,
    sums: Any,
) -> None:
    """Attend from one span's queries to the blocks of one split, for one KV head."""
    (_, layers, kv_heads, _, half_block), (first, count, position, _) = pool.shape, span
    size, padded, group = heads.shape[2], half_block // BLOCK, heads.shape[1] // kv_heads - 2
    rows, end, own = count * group, position + count, slice(first * group, (first + count) * group)
    weighted, peaks, totals = sums[0][own], sums[1][own], sums[2][own]
    work = np.empty(rows * (size + BLOCK), _F)
    queries, scores = work[: rows * size].reshape(rows, size), work[rows * size :].reshape(rows, BLOCK)
    for row in range(rows):
        peaks[row], totals[row], query = _EMPTY_PEAK, 0, heads[first + row // group, kv_head * group + row % group]
        for d in range(size):
            queries[row, d] = query[d]
        for d in range(padded):
            weighted[row, d] = 0

    oldest, last = max(position - window + 1, 0) // BLOCK, (end - 1) // BLOCK
    for index in range(oldest + (split - oldest) % _SPLITS, last + 1, _SPLITS):
        start = index * BLOCK
        filled = min(end - start, BLOCK)
        keys = ((table[index] * layers + layer) * kv_heads + kv_head) * 2 * half_block
        following = table[index + _SPLITS if index + _SPLITS <= last else min(split + 1, last)]
        next_keys = (following - table[index]) * layers * kv_heads * 2 * half_block - half_block
        for at in range(0, filled, PANEL):
            panel = (pool, keys + at * size, half_block)
            multiply_panel(format, panel, (queries, 0, size), (scores, at, BLOCK), rows, size, False)
        for row in range(rows):
            seen = position + row // group + 1 - start
            _online_softmax(scores, weighted, peaks, totals, row, seen - window, seen)
        for at in range(0, padded, PANEL):
            values = (pool, keys + half_block + at * BLOCK, next_keys)
            multiply_panel(format, values, (scores, 0, BLOCK), (weighted, at, padded), rows, filled, True)


@compiled(math=VECTOR_MATH)
def _online_softmax(scores: Any, weighted: Any, peaks: Any, totals: Any, row: int, low: int, high: int) -> None:
    """Turn one block's scores into weights, and update the row's sums. Keys outside `low` to `high` are masked."""
    if low > 0 or high < BLOCK:
        for key in range(BLOCK):
            scores[row, key] = scores[row, key] if low <= key < high else _MASKED
    peak = max(peaks[row], largest(scores[row], BLOCK))
    if peak > peaks[row]:
        rescale = exp(peaks[row] - peak)
        peaks[row] = peak
        totals[row] *= rescale
        for d in range(weighted.shape[1]):
            weighted[row, d] *= rescale
    total = _F(0)
    for key in range(BLOCK):
        scores[row, key] = weight = exp(scores[row, key] - peak)
        total += weight
    totals[row] += total


@compiled()
def _merge_splits(weighted: Any, peaks: Any, totals: Any, group: int, size: int) -> Any:
    """Combine the splits' partial softmaxes, and return [token, heads * size]."""
    kv_heads, splits, rows = peaks.shape
    out = np.zeros((rows // group, kv_heads, group, size), _F)
    for head in range(kv_heads):
        for row in range(rows):
            peak, total, result = _EMPTY_PEAK, _F(0), out[row // group, head, row % group]
            for split in range(splits):
                peak = max(peak, peaks[head, split, row])
            for split in range(splits):
                peaks[head, split, row] = exp(peaks[head, split, row] - peak)
                total += peaks[head, split, row] * totals[head, split, row]
            for split in range(splits):
                share = peaks[head, split, row] / total
                for d in range(size):
                    result[d] += share * weighted[head, split, row, d]
    return out.reshape(len(out), -1)
