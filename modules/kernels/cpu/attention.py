"""Paged attention with RoPE, by online softmax and split-K.

The pool is [block, layer, KV head, keys or values, BLOCK * padded head size]. Both are laid out as panels: keys in
panels of positions, and values in panels of dimensions. So both matmuls are `multiply_panel`. A sequence's blocks go
round-robin to a fixed number of splits, which threads can share, and each split visits its blocks in order. So a result
does not depend on the threads, on how the prefill was chunked, or on what else is in the batch. In an int8 pool, the
keys and the values are each followed by a float32 scale for each position.
"""

from typing import Any, Final

import numpy as np

from modules.kernels.cpu.compiling import VECTOR_MATH, compiled
from modules.kernels.cpu.maths import exp, inverse_rms, normalise, softcapped
from modules.kernels.cpu.panel import multiply_panel
from modules.kernels.cpu.steps import step
from modules.kernels.cpu.tape import Stream
from modules.kernels.cpu.vectors import PANEL, largest
from modules.kernels.formats.contract import Floats
from modules.kernels.formats.floats import FloatFormat, narrowed
from modules.kernels.layer_options import AttentionOptions
from modules.kernels.plans import AttentionPlan, HostArray, Rotations

BLOCK: Final = 64
SPAN: Final = 24  # tokens whose queries share one pass over the cache
_SPLITS: Final = 4
_F: Final = np.float32
_U: Final = np.uint64  # as an index, it saves the check for a negative one
_MASKED, _EMPTY_PEAK = _F(-1e30), _F(-1e29)
_NONE: Final = np.empty(0, _F)


def block_shape(layers: int, kv_heads: int, head_size: int, format: FloatFormat) -> tuple[int, ...]:
    """Return the shape of one block of the pool."""
    scale_bytes = 4 if format.bits == 8 else 0
    return layers, kv_heads, 2, BLOCK * (head_size + -head_size % PANEL + scale_bytes)


def export_block(block: HostArray, tokens: int, head_size: int) -> HostArray:
    """Compute `Ops.export_block`."""
    if tokens == BLOCK:
        return block
    is_kept, is_filled = np.zeros(block.shape[2:], bool), np.arange(BLOCK) < tokens
    is_kept[0, : BLOCK * head_size].reshape(-1, head_size, PANEL)[:] = is_filled.reshape(-1, 1, PANEL)
    is_kept[1, : BLOCK * (head_size + -head_size % PANEL)].reshape(-1, BLOCK, PANEL)[:] = is_filled[:, None]
    if block.itemsize == 1:
        is_kept[:, -4 * BLOCK :] = is_filled.repeat(4)
    return np.where(is_kept, block, 0)


def attend(
    stream: Stream,
    qkv: Floats,
    options: AttentionOptions[Floats],
    rotations: Rotations[Floats],
    format: FloatFormat,
    pool: HostArray,
    plan: AttentionPlan[HostArray],
) -> Floats:
    """Compute `Ops.attend`. `format` is the pool's."""
    tokens, size, kv_heads, layer = len(qkv), options.head_size, pool.shape[2], options.layer
    heads, spans = qkv.reshape(tokens, qkv.shape[1] // size, size), plan.spans
    group = heads.shape[1] // kv_heads - (0 if options.shares_cache else 2)
    shape = (kv_heads, _SPLITS, tokens * group)
    sums = (stream.empty((*shape, size + -size % PANEL)), stream.empty(shape), stream.empty(shape))
    out, tasks = stream.empty((tokens, kv_heads, group, size)), kv_heads * len(spans)
    qk_norms, sinks = (_NONE if each is None else each for each in (options.qk_norms, options.sinks))
    inputs = (heads, group, _F(options.scale), (qk_norms, options.normalises_values, float(options.epsilon)))
    stream.launch(_store_span, tasks, *inputs, tuple(rotations), pool, layer, plan.slots, spans, format=format)
    scoring = (options.window, _F(options.softcap))
    stream.launch(_attend_span, tasks * _SPLITS, heads, pool, layer, scoring, *plan, sums, format=format)
    stream.launch(_merge_splits, tasks, spans, *sums, sinks, out)
    return out.reshape(tokens, kv_heads * group * size)


@step()
def _store_span(
    task: int,
    format: Any,
    heads: Any,
    group: int,
    scale: Any,
    norms: Any,
    rotations: Any,
    pool: Any,
    layer: int,
    slots: Any,
    spans: Any,
) -> None:
    """Normalise and rotate one KV head of a span, and its queries, and cache it. `heads` is [token, head, size]."""
    (kv_head, index), kv_heads, size = divmod(task, len(spans)), pool.shape[2], heads.shape[2]
    (qk_norms, normalises_values, epsilon), (cos, sin, query_scales) = norms, rotations
    for token in range(spans[index, 0], spans[index, 0] + spans[index, 1]):
        for head in range(kv_head * group, (kv_head + 1) * group):
            _rotate(heads[token, head], qk_norms[:size], epsilon, cos[token], sin[token])
            _scale(heads[token, head], scale * query_scales[token])
        if heads.shape[1] > group * kv_heads:
            key, value = heads[token, group * kv_heads + kv_head], heads[token, (group + 1) * kv_heads + kv_head]
            _rotate(key, qk_norms[size:], epsilon, cos[token], sin[token])
            if normalises_values:
                _scale(value, inverse_rms(value, epsilon))
            _store(format, key, value, pool[slots[token] // BLOCK, layer, kv_head], slots[token] % BLOCK)


@compiled()
def _rotate(head: Any, norm: Any, epsilon: float, cos: Any, sin: Any) -> None:
    if len(norm):
        normalise(head, norm, epsilon, head)
    low, high = head[: len(cos)], head[len(cos) :]
    for d in range(len(cos)):
        low[d], high[d] = low[d] * cos[d] - high[d] * sin[d], high[d] * cos[d] + low[d] * sin[d]


@compiled()
def _scale(values: Any, factor: Any) -> None:
    for at in range(len(values)):
        values[at] *= factor


@compiled()
def _store(format: Any, key: Any, value: Any, block: Any, offset: int) -> None:
    keys, values, size = block[0], block[1], len(key)
    if block.itemsize == 1:
        _scales(keys)[offset], _scales(values)[offset] = _to_levels(key), _to_levels(value)
    for d in range(size):
        keys[_key_place(offset, d, size)] = narrowed(format, key[d])
    for first in range(0, size, PANEL):
        source, target = value[first : first + PANEL], values[_value_place(offset, first) :]
        for d in range(len(source)):
            target[d] = narrowed(format, source[d])


@compiled()
def _to_levels(head: Any) -> Any:
    """Stretch a head to the range of int8, and return the scale that undoes it."""
    peak = _F(1e-30)
    for value in head:
        peak = max(peak, abs(value))
    _scale(head, _F(127) / peak)
    return peak / _F(127)


@compiled()
def _scales(keys_or_values: Any) -> Any:
    return keys_or_values[-4 * BLOCK :].view(np.float32)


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
    if source.itemsize == 1:
        for part in range(2):
            _scales(target[part])[target_offset] = _scales(source[part])[offset]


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
    scoring: Any,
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
    size, padded, group, window = heads.shape[2], sums[0].shape[3], sums[0].shape[2] // len(heads), scoring[0]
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
        _attend_block(format, cached, next_keys, state, places, 0, shared, start, scoring)
        for token in range(shared, count):  # a branch reads a copy, with itself in its position
            copy, (block, offset) = cached, divmod(slots[first + token], BLOCK)
            if start <= places[token] < start + BLOCK:
                copy = cached.copy()
                _copy_token(pool[block, layer, kv_head], offset, copy, places[token] - start, size)
            _attend_block(format, copy, 0, state, places, token, token + 1, start, scoring)


@compiled()
def _attend_block(
    format: Any, block: Any, next_keys: int, state: Any, positions: Any, first: int, end: int, start: int, scoring: Any
) -> None:
    """Add one KV head's part of a block, which begins at the position `start`, to the sums of some tokens."""
    if first == end:
        return
    (queries, scores, weighted, peaks, totals), (window, softcap) = state, scoring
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
            if block.itemsize == 1:
                _multiply(scores[row], _scales(block[0]))
            if softcap:
                for key in range(BLOCK):
                    scores[row, key] = softcapped(scores[row, key], softcap)
            _online_softmax(scores, weighted, peaks, totals, row, seen - window, seen)
            if block.itemsize == 1:
                _multiply(scores[row], _scales(block[1]))
    for at in range(0, padded, PANEL):
        values, sums = (block, half_block + at * BLOCK, next_keys), (weighted, low * padded + at, padded)
        multiply_panel(format, values, (scores, low * BLOCK, BLOCK), sums, rows, filled, True)


@compiled()
def _multiply(scores: Any, scales: Any) -> None:
    for key in range(BLOCK):
        scores[key] *= scales[key]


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
def _merge_splits(task: int, spans: Any, weighted: Any, peaks: Any, totals: Any, sinks: Any, out: Any) -> None:
    """Combine the splits' partial softmaxes for one span and KV head. `out` is [token, KV head, its queries, size]."""
    (head, index), (group, size) = divmod(task, len(spans)), out.shape[2:]
    first, count, position, _ = spans[index]
    splits = _splits_in_use(position + count)
    for row in range(first * group, (first + count) * group):
        peak = sink = sinks[head * group + row % group] if len(sinks) else _MASKED
        for split in range(splits):
            peak = max(peak, peaks[head, split, row])
        total, result = exp(sink - peak), out[row // group, head, row % group]
        for split in range(splits):
            peaks[head, split, row] = exp(peaks[head, split, row] - peak)
            total += peaks[head, split, row] * totals[head, split, row]
        result[:] = 0
        for split in range(splits):
            share = peaks[head, split, row] / total
            for d in range(size):
                result[d] += share * weighted[head, split, row, d]
