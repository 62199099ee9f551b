"""Paged attention with RoPE, by online softmax and split-K.

The pool is [block, layer, KV head, keys or values, BLOCK * padded head size]. Both are laid out as panels: keys in
panels of positions, and values in panels of dimensions. So both matmuls are `multiply_panel`. A sequence's blocks go
round-robin to a fixed number of splits, which threads can share, and each split visits its blocks in order. So a result
does not depend on the threads, on how the prefill was chunked, or on what else is in the batch.
"""

from typing import Any, Final

import numpy as np

from modules.kernels.cpu.compiling import VECTOR_MATH, compiled
from modules.kernels.cpu.maths import exp, normalise
from modules.kernels.cpu.panel import multiply_panel
from modules.kernels.cpu.steps import step
from modules.kernels.cpu.tape import Stream
from modules.kernels.cpu.vectors import PANEL, largest
from modules.kernels.formats.contract import Floats
from modules.kernels.formats.floats import FloatFormat, narrowed
from modules.kernels.plans import AttentionPlan, HostArray

BLOCK: Final = 64
SPAN: Final = 24  # tokens whose queries share one pass over the cache
_SPLITS: Final = 4
_F: Final = np.float32
_U: Final = np.uint64  # as an index, it saves the check for a negative one
_MASKED, _EMPTY_PEAK = _F(-1e30), _F(-1e29)


def block_shape(layers: int, kv_heads: int, head_size: int) -> tuple[int, ...]:
    """Return the shape of one block of the pool."""
    return layers, kv_heads, 2, BLOCK * (head_size + -head_size % PANEL)


def attend(
    stream: Stream,
    qkv: Floats,
    qk_norms: Floats,
    epsilon: float,
    window: int,
    format: FloatFormat,
    pool: HostArray,
    layer: int,
    plan: AttentionPlan[HostArray],
) -> Floats:
    """Compute `Ops.attend`. `qk_norms` may be empty, and `format` is the pool's."""
    tokens, size, kv_heads = len(qkv), 2 * plan.cos.shape[1], pool.shape[2]
    heads, spans = qkv.reshape(tokens, -1, size), plan.spans
    group = heads.shape[1] // kv_heads - 2
    shape = (kv_heads, _SPLITS, tokens * group)
    sums = (stream.empty((*shape, pool.shape[4] // BLOCK)), stream.empty(shape), stream.empty(shape))
    out, tasks = stream.empty((tokens, kv_heads, group, size)), kv_heads * len(spans)
    stream.launch(_store_span, tasks, heads, qk_norms, epsilon, pool, layer, *plan[:3], spans, format=format)
    stream.launch(_attend_span, tasks * _SPLITS, heads, pool, layer, window, *plan[2:], sums, format=format)
    stream.launch(_merge_splits, tasks, spans, *sums, out)
    return out.reshape(tokens, -1)


@step()
def _store_span(
    task: int,
    format: Any,
    heads: Any,
    qk_norms: Any,
    epsilon: float,
    pool: Any,
    layer: int,
    cos: Any,
    sin: Any,
    slots: Any,
    spans: Any,
) -> None:
    kv_head, index = divmod(task, len(spans))
    for token in range(spans[index, 0], spans[index, 0] + spans[index, 1]):
        _rope_and_store(
            heads[token], kv_head, qk_norms, epsilon, cos[token], sin[token], format, pool, layer, slots[token]
        )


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
        head, scale = (heads[kv_head * group + index], _F(1 / np.sqrt(size))) if index < group else (key, _F(1))
        if len(qk_norms):
            normalise(head, qk_norms[:size] if index < group else qk_norms[size:], epsilon, head)
        low, high = head[:half], head[half:]
        for d in range(half):
            low[d], high[d] = (low[d] * cos[d] - high[d] * sin[d]) * scale, (high[d] * cos[d] + low[d] * sin[d]) * scale
    block, offset = divmod(slot, BLOCK)
    keys, values = pool[block, layer, kv_head, 0], pool[block, layer, kv_head, 1]
    for d in range(size):
        keys[_key_place(offset, d, size)] = narrowed(format, key[d])
    for first in range(0, size, PANEL):
        source, target = value[first : first + PANEL], values[_value_place(offset, first) :]
        for d in range(len(source)):
            target[d] = narrowed(format, source[d])


@compiled()
def _key_place(offset: int, dimension: int, size: int) -> Any:
    return (_U(offset) // _U(PANEL) * _U(size) + _U(dimension)) * _U(PANEL) + _U(offset) % _U(PANEL)


@compiled()
def _value_place(offset: int, dimension: int) -> Any:
    return (_U(dimension) // _U(PANEL) * _U(BLOCK) + _U(offset)) * _U(PANEL) + _U(dimension) % _U(PANEL)


@compiled()
def _copy_token(source: Any, offset: int, target: Any, target_offset: int, size: int) -> None:
    """Copy one token's key and value between one KV head's parts of two blocks."""
    for d in range(size):
        target[0, _key_place(target_offset, d, size)] = source[0, _key_place(offset, d, size)]
        target[1, _value_place(target_offset, d)] = source[1, _value_place(offset, d)]


@step()
def move_token(task: int, pool: Any, source: int, target: int, size: int) -> None:
    """Copy a token from one slot to another. A task is a KV head of a layer."""
    layer, kv_head = divmod(task, pool.shape[2])
    old, new = pool[source // BLOCK, layer, kv_head], pool[target // BLOCK, layer, kv_head]
    _copy_token(old, source % BLOCK, new, target % BLOCK, size)


@step()
def _attend_span(
    task: int,
    format: Any,
    heads: Any,
    pool: Any,
    layer: int,
    window: int,
    slots: Any,
    positions: Any,
    spans: Any,
    tables: Any,
    sums: Any,
) -> None:
    """Attend from one span's queries to the blocks of one split, for one KV head."""
    which, span = divmod(task, len(spans))
    kv_head, split = divmod(which, _SPLITS)
    (_, layers, kv_heads, _, half_block), (first, count, position, sequence) = pool.shape, spans[span]
    if split >= _splits_in_use(position + count):
        return
    table = tables[sequence]
    size, padded, group = heads.shape[2], half_block // BLOCK, heads.shape[1] // kv_heads - 2
    rows, own = count * group, slice(first * group, (first + count) * group)
    weighted, peaks, totals = sums[0][kv_head, split, own], sums[1][kv_head, split, own], sums[2][kv_head, split, own]
    work = np.empty(rows * (size + BLOCK), _F)
    queries, scores = work[: rows * size].reshape(rows, size), work[rows * size :].reshape(rows, BLOCK)
    for row in range(rows):
        peaks[row], totals[row], query = _EMPTY_PEAK, 0, heads[first + row // group, kv_head * group + row % group]
        for d in range(size):
            queries[row, d] = query[d]
        for d in range(padded):
            weighted[row, d] = 0

    state, places = (queries, scores, weighted, peaks, totals), positions[first : first + count]
    oldest, last = max(places.min() - window + 1, 0) // BLOCK, places.max() // BLOCK
    for index in range(oldest + (split - oldest) % _SPLITS, last + 1, _SPLITS):
        start, cached = index * BLOCK, pool[table[index], layer, kv_head]
        following = table[index + _SPLITS if index + _SPLITS <= last else min(split + 1, last)]
        next_keys = (following - table[index]) * layers * kv_heads * 2 * half_block - half_block
        shared = 0  # the tokens that read the block as it is
        while shared < count and (places[shared] == position + shared or places[shared] >= start + BLOCK):
            shared += 1
        _attend_block(format, cached, next_keys, state, places, 0, shared, start, window)
        for token in range(shared, count):  # a branch reads a copy, with itself in its position
            copy, (block, offset) = cached, divmod(slots[first + token], BLOCK)
            if start <= places[token] < start + BLOCK:
                copy = cached.copy()
                _copy_token(pool[block, layer, kv_head], offset, copy, places[token] - start, size)
            _attend_block(format, copy, 0, state, places, token, token + 1, start, window)


@compiled()
def _attend_block(
    format: Any, block: Any, next_keys: int, state: Any, positions: Any, first: int, end: int, start: int, window: int
) -> None:
    """Add one KV head's part of a block, which begins at the position `start`, to the sums of some tokens."""
    if first == end:
        return
    queries, scores, weighted, peaks, totals = state
    size, padded, half_block, group = (
        queries.shape[1],
        weighted.shape[1],
        block.shape[1],
        len(queries) // len(positions),
    )
    filled, low, rows = min(positions[first:end].max() + 1 - start, BLOCK), first * group, (end - first) * group
    if filled <= 0:
        return
    for at in range(0, filled, PANEL):
        keys = (block, at * size, half_block)
        multiply_panel(format, keys, (queries, low * size, size), (scores, low * BLOCK + at, BLOCK), rows, size, False)
    for token in range(first, end):
        seen = positions[token] + 1 - start
        for row in range(token * group, (token + 1) * group):
            _online_softmax(scores, weighted, peaks, totals, row, seen - window, seen)
    for at in range(0, padded, PANEL):
        values, sums = (block, half_block + at * BLOCK, next_keys), (weighted, low * padded + at, padded)
        multiply_panel(format, values, (scores, low * BLOCK, BLOCK), sums, rows, filled, True)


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
def _splits_in_use(length: int) -> int:
    return min(_SPLITS, -(-length // BLOCK))


@step()
def _merge_splits(task: int, spans: Any, weighted: Any, peaks: Any, totals: Any, out: Any) -> None:
    """Combine the splits' partial softmaxes for one span and KV head. `out` is [token, KV head, its queries, size]."""
    (head, index), (group, size) = divmod(task, len(spans)), out.shape[2:]
    first, count, position, _ = spans[index]
    splits = _splits_in_use(position + count)
    for row in range(first * group, (first + count) * group):
        peak, total, result = _EMPTY_PEAK, _F(0), out[row // group, head, row % group]
        for split in range(splits):
            peak = max(peak, peaks[head, split, row])
        for split in range(splits):
            peaks[head, split, row] = exp(peaks[head, split, row] - peak)
            total += peaks[head, split, row] * totals[head, split, row]
        result[:] = 0
        for split in range(splits):
            share = peaks[head, split, row] / total
            for d in range(size):
                result[d] += share * weighted[head, split, row, d]
