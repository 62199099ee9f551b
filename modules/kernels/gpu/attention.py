"""Paged attention with RoPE. The pool is [block, layer, KV head, keys or values, BLOCK, head size].

A program takes the queries that share a KV head, from the tokens of one span. In decode there are too few of those to
fill a GPU, so the blocks are divided too (split-K, as in flash-decoding). Every grid follows from shapes alone.
"""

from typing import Final

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from modules.kernels.gpu.rows import load
from modules.kernels.plans import AttentionPlan

BLOCK: Final = 64
SPAN: Final = 64
_SPLITS: Final = 16
_PROGRAMS: Final = 256  # how many it takes to keep a large GPU busy


def attend(
    qkv: torch.Tensor,
    qk_norms: torch.Tensor | None,
    epsilon: float,
    window: int,
    pool: torch.Tensor,
    layer: int,
    plan: AttentionPlan[torch.Tensor],
) -> torch.Tensor:
    tokens, spans, (_, _, kv_heads, _, _, size) = len(qkv), len(plan.spans), pool.shape
    heads, padded = qkv.shape[1] // size - 2 * kv_heads, max(triton.next_power_of_2(size), 16)
    cache, shape = (pool[:, layer], pool.stride(0)), (heads, kv_heads, size, padded, BLOCK)
    queries, out = qkv.new_empty(tokens, heads, size, dtype=pool.dtype), qkv.new_empty(tokens, heads * size)
    _rope_and_store[tokens, heads + kv_heads](qkv, queries, qk_norms, epsilon, *cache, *plan[:3], *shape, num_warps=1)

    most_rows = min(tokens - spans + 1, SPAN) * heads // kv_heads
    is_large = padded * pool.itemsize > 256  # for a GPU's shared memory
    tile = 16 if most_rows <= 32 or is_large else 64
    tiles = triton.cdiv(most_rows, tile)
    splits = min(_SPLITS, triton.next_power_of_2(triton.cdiv(_PROGRAMS, spans * tiles * kv_heads)))
    sums = qkv.new_empty(tokens, heads, splits, size + 2, dtype=torch.float32) if splits > 1 else None
    places = (plan.spans, plan.block_tables, plan.block_tables.shape[1], window, splits)
    _attend[spans * tiles, kv_heads, splits](
        queries, out, sums, *cache, *places, tiles, tile, *shape, num_stages=1 if is_large else 2
    )
    if sums is not None:
        _merge_splits[tokens * heads,](sums, out, splits, _SPLITS, size, padded)
    return out


@triton.jit
def _rope_and_store(
    qkv: tensor, queries: tensor, qk_norms: tensor, epsilon: tensor, pool: tensor, stride: tensor, cos: tensor,
    sin: tensor, slots: tensor, heads: constexpr, kv_heads: constexpr, size: constexpr, padded: constexpr,
    block: constexpr,
) -> None:  # fmt: skip
    """Apply RoPE to one head of one token. A query goes to `queries`, and a key to the pool with its value."""
    token, head, at = tl.program_id(0), tl.program_id(1), tl.arange(0, padded)
    mask, opposite, angle = at < size, (at + size // 2) % size, token * (size // 2) + at % (size // 2)
    source = qkv + (token * (heads + 2 * kv_heads) + head) * size
    own, other = load(source + at, mask), load(source + opposite, mask)
    if qk_norms is not None:
        weights, scale = qk_norms + tl.where(head < heads, 0, size), tl.rsqrt(tl.sum(own * own) / size + epsilon)
        own, other = own * scale * load(weights + at, mask), other * scale * load(weights + opposite, mask)
    rotated = own * load(cos + angle, mask) + tl.where(at < size // 2, -other, other) * load(sin + angle, mask)
    if head < heads:
        tl.store(queries + (token * heads + head) * size + at, rotated, mask)
    else:
        slot = tl.load(slots + token)
        keys = pool + slot // block * stride + ((head - heads) * 2 * block + slot % block) * size + at
        tl.store(keys, rotated, mask)
        tl.store(keys + block * size, load(source + kv_heads * size + at, mask), mask)


@triton.jit(do_not_specialize=["width", "splits", "tiles"])
def _attend(
    queries: tensor, out: tensor, sums: tensor, pool: tensor, stride: tensor, spans: tensor, tables: tensor,
    width: tensor, window: tensor, splits: tensor, tiles: tensor, tile: constexpr, heads: constexpr,
    kv_heads: constexpr, size: constexpr, padded: constexpr, block: constexpr,
) -> None:  # fmt: skip
    """Attend by online softmax. With several splits, `sums` gets the weighted values, peak score and total weight."""
    span, kv_head, split = spans + tl.program_id(0) // tiles * 4, tl.program_id(1), tl.program_id(2)
    first, count, position, table = tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)
    group: constexpr = heads // kv_heads
    first_row, at, place = tl.program_id(0) % tiles * tile, tl.arange(0, padded), tl.arange(0, block)
    if first_row < count * group:
        rows = first_row + tl.arange(0, tile)
        which, own = (first + rows // group) * heads + kv_head * group + rows % group, position + rows // group
        mask = (rows < count * group)[:, None] & (at < size)[None, :]
        query = tl.load(queries + which[:, None] * size + at[None, :], mask, 0.0)
        peak, total = tl.full([tile], -1e29, tl.float32), tl.zeros([tile], tl.float32)
        weighted = tl.zeros([tile, padded], tl.float32)
        oldest, end = tl.maximum(position - window + 1, 0) // block, position + count
        for index in range(oldest + split, tl.cdiv(end, block), splits):
            start = pool + tl.load(tables + table * width + index) * stride + kv_head * 2 * block * size
            positions, cells = index * block + place, start + place[:, None] * size + at[None, :]
            filled = (positions < end)[:, None] & (at < size)[None, :]
            scores = tl.dot(query, tl.trans(tl.load(cells, filled, 0.0)), input_precision="ieee") * size**-0.5
            distance = own[:, None] - positions[None, :]
            scores = tl.where((distance >= 0) & (distance < window), scores, -1e30)
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, rescale = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
            values = tl.load(cells + block * size, filled, 0.0)
            weighted = weighted * rescale[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
            peak, total = higher, total * rescale + tl.sum(weights, 1)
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
