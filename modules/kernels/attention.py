"""Rotary attention over a pool of blocks.

The pool is [block, layer, key head, keys or values, BLOCK * padded head size]. Both are laid out as panels: keys in
panels of positions, and values in panels of dimensions. So both products are `multiply_panel`. A query meets the blocks
in order, so its result does not depend on how the prompt was chunked or on what else is in the batch.
"""

from typing import Any, Final

import numpy as np
from numba import prange

from modules.kernels.compiling import VECTOR_MATH, compiled
from modules.kernels.panel import PANEL, multiply_panel
from modules.kernels.rows import exp, normalise

BLOCK: Final = 64
SPAN: Final = 12  # tokens whose queries share one pass over the cache
_F: Final = np.float32
_MASKED, _NOTHING_YET = _F(-1e30), _F(-1e29)


def pool_shape(layers: int, key_heads: int, head_size: int) -> tuple[int, ...]:
    """Of one block."""
    return layers, key_heads, 2, BLOCK * (head_size + -head_size % PANEL)


@compiled()
def rotate_and_store(
    heads: Any, norms: Any, epsilon: float, cos: Any, sin: Any, pool: Any, layer: int, slots: Any
) -> None:
    """`heads` is [token, query, key and value heads, size]. `norms` is [query or key, size], or has no rows."""
    key_heads, size = pool.shape[2], heads.shape[2]
    queries, half = heads.shape[1] - 2 * key_heads, size // 2
    for token in range(len(heads)):
        for index in range(queries + key_heads):
            head = heads[token, index]
            if len(norms):
                normalise(head, norms[int(index >= queries)], epsilon, head)
            low, high, c, s = head[:half], head[half:], cos[token], sin[token]
            for d in range(half):
                low[d], high[d] = low[d] * c[d] - high[d] * s[d], high[d] * c[d] + low[d] * s[d]
        block, place = divmod(slots[token], BLOCK)
        for index in range(key_heads):
            keys, values = pool[block, layer, index, 0], pool[block, layer, index, 1]
            for d in range(size):
                keys[(place // PANEL * size + d) * PANEL + place % PANEL] = heads[token, queries + index, d]
                values[(d // PANEL * BLOCK + place) * PANEL + d % PANEL] = heads[token, queries + key_heads + index, d]


@compiled(parallel=True)
def attend(heads: Any, pool: Any, layer: int, window: int, spans: Any, tables: Any, out: Any) -> None:
    """A span is (first token in the batch, tokens, first position, row of `tables`)."""
    for item in prange(pool.shape[2] * len(spans)):
        key_head, index = divmod(np.int64(item), len(spans))
        first, count, position, table = spans[index]
        _attend_span(heads, pool, layer, window, key_head, first, count, position, tables[table], out)


@compiled()
def _attend_span(
    heads: Any,
    pool: Any,
    layer: int,
    window: int,
    key_head: int,
    first: int,
    count: int,
    position: int,
    table: Any,
    out: Any,
) -> None:
    _, layers, key_heads, _, extent = pool.shape
    size, padded, group = heads.shape[2], extent // BLOCK, out.shape[1] // key_heads
    rows, end = count * group, position + count
    queries, scale = np.empty((rows, size), _F), _F(size**-0.5)
    for row in range(rows):
        for d in range(size):
            queries[row, d] = heads[first + row // group, key_head * group + row % group, d] * scale
    scores, mixed = np.empty((rows, BLOCK), _F), np.zeros((rows, padded), _F)
    peaks, totals = np.full(rows, _NOTHING_YET), np.zeros(rows, _F)

    last = (end - 1) // BLOCK
    for index in range(max(position - window + 1, 0) // BLOCK, last + 1):
        start = index * BLOCK
        filled = min(end - start, BLOCK)
        keys = ((table[index] * layers + layer) * key_heads + key_head) * 2 * extent
        next_keys = (table[min(index + 1, last)] - table[index]) * layers * key_heads * 2 * extent - extent
        for at in range(0, filled, PANEL):
            multiply_panel((pool, keys + at * size, extent), (queries, 0, size), (scores, at, BLOCK), rows, size, False)
        for row in range(rows):
            seen = position + row // group + 1 - start
            _weigh(scores, mixed, peaks, totals, row, seen - window, seen)
        for at in range(0, padded, PANEL):
            values = (pool, keys + extent + at * BLOCK, next_keys)
            multiply_panel(values, (scores, 0, BLOCK), (mixed, at, padded), rows, filled, True)

    for row in range(rows):
        for d in range(size):
            out[first + row // group, key_head * group + row % group, d] = mixed[row, d] / totals[row]


@compiled(math=VECTOR_MATH)
def _weigh(scores: Any, mixed: Any, peaks: Any, totals: Any, row: int, low: int, high: int) -> None:
    """One block of a running softmax. Only the keys from `low` to `high` count."""
    if low > 0 or high < BLOCK:
        for key in range(BLOCK):
            scores[row, key] = scores[row, key] if low <= key < high else _MASKED
    peak, higher = peaks[row], 0
    for key in range(BLOCK):  # this vectorises, and a maximum would not
        higher += scores[row, key] > peak
    if higher:
        for key in range(BLOCK):
            peak = max(peak, scores[row, key])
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
