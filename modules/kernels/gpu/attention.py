"""Paged attention with RoPE. The pool is [block, layer, KV head, keys or values, BLOCK * head size].

A program takes the queries that share a KV head, from the tokens of one span. In decode there are too few of those to
fill a GPU, so the blocks are divided too (split-K, as in flash-decoding). Every grid follows from shapes alone. In an
int8 pool, the keys and the values are each followed by a float32 scale for each position.
"""

from typing import Final

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from modules.kernels.gpu.rows import load
from modules.kernels.layer_options import AttentionOptions
from modules.kernels.plans import AttentionPlan, HostArray, Rotations

BLOCK: Final = 64
SPAN: Final = 64
_BLOCK: Final = constexpr(BLOCK)
_SPLITS: Final = 16
_PROGRAMS: Final = 256  # how many it takes to keep a large GPU busy
_TILE_BYTES: Final = 32768  # of keys at once, for a GPU's shared memory


def block_shape(layers: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> tuple[int, ...]:
    return layers, kv_heads, 2, BLOCK * (head_size + (4 if dtype == torch.int8 else 0))


def export_block(block: torch.Tensor, tokens: int, head_size: int) -> HostArray:
    """Compute `Ops.export_block`."""
    stored, scales = block.view(torch.uint8).to("cpu", copy=True).numpy(), BLOCK * head_size * block.itemsize
    stored[..., tokens * head_size * block.itemsize : scales] = stored[..., scales + 4 * tokens :] = 0
    return stored


def attend(
    qkv: torch.Tensor,
    options: AttentionOptions[torch.Tensor],
    rotations: Rotations[torch.Tensor],
    pool: torch.Tensor,
    plan: AttentionPlan[torch.Tensor],
) -> torch.Tensor:
    """Compute `Ops.attend`."""
    tokens, spans, kv_heads, size = len(qkv), len(plan.spans), pool.shape[2], options.head_size
    stored_heads, padded = 0 if options.shares_cache else kv_heads, max(triton.next_power_of_2(size), 16)
    heads, dtype = qkv.shape[1] // size - 2 * stored_heads, qkv.dtype if pool.dtype == torch.int8 else pool.dtype
    cache, shape = (pool[:, options.layer], pool.stride(0), pool.shape[4]), (heads, size, padded)
    queries, out = qkv.new_empty(tokens, heads, size, dtype=dtype), qkv.new_empty(tokens, heads * size)
    norms, half = (options.qk_norms, options.epsilon, options.normalises_values), rotations.cos.shape[1]
    rope = (*(rotations[:2] if half else (None, None)), rotations.query_scales, half)
    _rope_and_store[tokens, heads + stored_heads](
        qkv, queries, *norms, *rope, plan.slots, *cache, stored_heads, *shape, num_warps=1
    )

    most_rows, head_bytes = min(tokens - spans + 1, SPAN) * heads // kv_heads, padded * dtype.itemsize
    tile, keys = 16 if most_rows <= 32 or head_bytes > 256 else 64, min(_TILE_BYTES // head_bytes, BLOCK)
    tiles = triton.cdiv(most_rows, tile)
    splits = min(_SPLITS, triton.next_power_of_2(triton.cdiv(_PROGRAMS, spans * tiles * kv_heads)))
    sums = qkv.new_empty(tokens, heads, splits, size + 2, dtype=torch.float32) if splits > 1 else None
    places = (plan.spans, plan.block_tables, plan.block_tables.shape[1], options.window, splits, tiles, tile, keys)
    scoring = (options.sinks, float(options.scale), float(options.softcap))
    _attend[spans * tiles, kv_heads, splits](
        queries,
        out,
        sums,
        *scoring,
        *places,
        *cache,
        heads // kv_heads,
        *shape,
        num_stages=1 if head_bytes > 256 else 2,
    )
    if sums is not None:
        _merge_splits[tokens * heads,](sums, out, splits, _SPLITS, size, padded)
    return out


@triton.jit
def _scales(keys_or_values: tensor, size: constexpr) -> tensor:
    return (keys_or_values + _BLOCK * size).to(tl.pointer_type(tl.float32))


@triton.jit
def _store(target: tensor, offset: tensor, head: tensor, size: constexpr, padded: constexpr) -> None:
    at = tl.arange(0, padded)
    if target.dtype.element_ty == tl.int8:
        scale = tl.maximum(tl.max(tl.abs(head)), 1e-30) / 127
        tl.store(_scales(target, size) + offset, scale)
        head = tl.floor(head / scale + 0.5)
    tl.store(target + offset * size + at, head, at < size)


@triton.jit
def _rope_and_store(
    qkv: tensor, queries: tensor, qk_norms: tensor, epsilon: tensor, normalises_values: constexpr, cos: tensor,
    sin: tensor, query_scales: tensor, half: constexpr, slots: tensor, pool: tensor, stride: tensor, part: constexpr,
    kv_heads: constexpr, heads: constexpr, size: constexpr, padded: constexpr,
) -> None:  # fmt: skip
    """Apply RoPE to one head of one token. A query goes to `queries`, and a key to the pool with its value."""
    token, head, at = tl.program_id(0), tl.program_id(1), tl.arange(0, padded)
    mask, is_turned, opposite = at < size, at < 2 * half, tl.where(at < half, at + half, at - half)
    source = qkv + (token * (heads + 2 * kv_heads) + head) * size
    own, other = load(source + at, mask), load(source + opposite, is_turned)
    if qk_norms is not None:
        weights, scale = qk_norms + tl.where(head < heads, 0, size), tl.rsqrt(tl.sum(own * own) / size + epsilon)
        own, other = own * scale * load(weights + at, mask), other * scale * load(weights + opposite, is_turned)
    if cos is not None:
        angle = token * half + at % half
        turned = own * load(cos + angle, is_turned) + tl.where(at < half, -other, other) * load(sin + angle, is_turned)
        own = tl.where(is_turned, turned, own)
    if head < heads:
        tl.store(queries + (token * heads + head) * size + at, own * tl.load(query_scales + token), mask)
    else:
        slot, value = tl.load(slots + token), load(source + kv_heads * size + at, mask)
        if normalises_values:
            value *= tl.rsqrt(tl.sum(value * value) / size + epsilon)
        keys = pool + slot // _BLOCK * stride + (head - heads) * 2 * part
        _store(keys, slot % _BLOCK, own, size, padded)
        _store(keys + part, slot % _BLOCK, value, size, padded)


@triton.jit(do_not_specialize=["width", "window", "splits", "tiles"])
def _attend(
    queries: tensor, out: tensor, sums: tensor, sinks: tensor, scale: constexpr, softcap: constexpr, spans: tensor,
    tables: tensor, width: tensor, window: tensor, splits: tensor, tiles: tensor, tile: constexpr, keys: constexpr,
    pool: tensor, stride: tensor, part: constexpr, group: constexpr, heads: constexpr, size: constexpr,
    padded: constexpr,
) -> None:  # fmt: skip
    """Attend by online softmax. With several splits, `sums` gets the weighted values, peak score and total weight."""
    span, kv_head, split = spans + tl.program_id(0) // tiles * 4, tl.program_id(1), tl.program_id(2)
    first, count, position, table = tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)
    first_row, at, place = tl.program_id(0) % tiles * tile, tl.arange(0, padded), tl.arange(0, keys)
    is_int8: constexpr = pool.dtype.element_ty == tl.int8
    if first_row < count * group:
        rows = first_row + tl.arange(0, tile)
        head, own = kv_head * group + rows % group, position + rows // group
        which, mask = (first + rows // group) * heads + head, (rows < count * group)[:, None] & (at < size)[None, :]
        query = tl.load(queries + which[:, None] * size + at[None, :], mask, 0.0)
        peak, total = tl.full([tile], -1e29, tl.float32), tl.zeros([tile], tl.float32)
        if sinks is not None:
            peak, total = tl.load(sinks + head), total + tl.where(split == 0, 1.0, 0.0)
        weighted = tl.zeros([tile, padded], tl.float32)
        oldest, end = tl.maximum(position - window + 1, 0) // keys, position + count
        for index in range(oldest + split, tl.cdiv(end, keys), splits):
            start = (
                pool
                + tl.load(tables + table * width + tl.cast(index * keys, tl.int32) // _BLOCK) * stride
                + kv_head * 2 * part
            )
            positions, offsets = index * keys + place, (index * keys + place) % _BLOCK
            cells, filled = (
                start + offsets[:, None] * size + at[None, :],
                (positions < end)[:, None] & (at < size)[None, :],
            )
            scores = tl.dot(query, tl.trans(tl.load(cells, filled, 0).to(query.dtype)), input_precision="ieee") * scale
            if is_int8:
                scores *= load(_scales(start, size) + offsets, positions < end)[None, :]
            if softcap > 0:
                scores = softcap * (2 * tl.sigmoid(scores * (2 / softcap)) - 1)
            distance = own[:, None] - positions[None, :]
            scores = tl.where((distance >= 0) & (distance < window), scores, -1e30)
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, rescale = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
            peak, total = higher, total * rescale + tl.sum(weights, 1)
            if is_int8:
                weights *= load(_scales(start + part, size) + offsets, positions < end)[None, :]
            values = tl.load(cells + part, filled, 0).to(query.dtype)
            weighted = weighted * rescale[:, None] + tl.dot(weights.to(query.dtype), values, input_precision="ieee")
        if sums is None:
            tl.store(out + which[:, None] * size + at[None, :], weighted / total[:, None], mask)
        else:
            target = sums + (which * splits + split) * (size + 2)
            tl.store(target[:, None] + at[None, :], weighted, mask)
            tl.store(target + size, peak, rows < count * group)
            tl.store(target + size + 1, total, rows < count * group)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    sums: tensor, out: tensor, splits: tensor, most: constexpr, size: constexpr, padded: constexpr
) -> None:
    split, at = tl.arange(0, most), tl.arange(0, padded)
    used, source = split < splits, sums + (tl.program_id(0) * splits + split) * (size + 2)
    peaks = tl.load(source + size, used, -1e30)
    shares = tl.exp(peaks - tl.max(peaks))
    weighted = tl.sum(shares[:, None] * load(source[:, None] + at[None, :], used[:, None] & (at < size)[None, :]), 0)
    tl.store(out + tl.program_id(0) * size + at, weighted / tl.sum(shares * load(source + size + 1, used)), at < size)
