"""Rotary attention over a pool of blocks: [block, layer, key head, keys or values, BLOCK, head size].

A program takes the queries that share a key head, from the tokens of one span. While decoding there are too few of
those to fill a GPU, so the blocks are dealt to strands as well. Every grid follows from shapes alone.
"""

from typing import Any, Final

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from modules.kernels.gpu.rows import load
from modules.kernels.plans import AttentionPlan

BLOCK: Final = 64
SPAN: Final = 64
_STRANDS: Final = 16
_PROGRAMS: Final = 128  # that keep a large GPU busy


def attend(qkv: Any, norms: Any, epsilon: float, window: int, pool: Any, layer: int, plan: AttentionPlan) -> Any:
    tokens, spans, (_, _, key_heads, _, _, size) = len(qkv), len(plan.spans), pool.shape
    heads, padded = qkv.shape[1] // size - 2 * key_heads, max(triton.next_power_of_2(size), 16)
    cache, shape = (pool[:, layer], pool.stride(0)), (heads, key_heads, size, padded, BLOCK)
    queries, out = qkv.new_empty(tokens, heads, size, dtype=pool.dtype), qkv.new_empty(tokens, heads * size)
    _rotate_and_store[tokens, heads + key_heads](qkv, queries, norms, epsilon, *cache, *plan[:3], *shape, num_warps=1)

    most_rows = min(tokens - spans + 1, SPAN) * heads // key_heads
    is_large = padded * pool.itemsize > 256  # for a GPU's shared memory
    tile = 16 if most_rows <= 32 or is_large else 64
    tiles = triton.cdiv(most_rows, tile)
    strands = min(_STRANDS, triton.next_power_of_2(triton.cdiv(_PROGRAMS, spans * tiles * key_heads)))
    sums = qkv.new_empty(tokens, heads, strands, size + 2, dtype=torch.float32)
    places = (plan.spans, plan.tables, plan.tables.shape[1], window, strands)
    _attend[spans * tiles, key_heads, strands](
        queries, sums, *cache, *places, tiles, tile, *shape, num_stages=1 if is_large else 2
    )
    _join_strands[tokens * heads,](sums, out, strands, _STRANDS, size, padded)
    return out


@triton.jit
def _rotate_and_store(
    qkv: tensor, queries: tensor, norms: tensor, epsilon: tensor, pool: tensor, stride: tensor, cos: tensor,
    sin: tensor, slots: tensor, heads: constexpr, key_heads: constexpr, size: constexpr, padded: constexpr,
    block: constexpr,
) -> None:  # fmt: skip
    """One query head of one token, or a key head with its values."""
    token, head, at = tl.program_id(0), tl.program_id(1), tl.arange(0, padded)
    real, opposite, angle = at < size, (at + size // 2) % size, token * (size // 2) + at % (size // 2)
    source = qkv + (token * (heads + 2 * key_heads) + head) * size
    own, other = load(source + at, real), load(source + opposite, real)
    if norms is not None:
        weights, scale = norms + tl.where(head < heads, 0, size), tl.rsqrt(tl.sum(own * own) / size + epsilon)
        own, other = own * scale * load(weights + at, real), other * scale * load(weights + opposite, real)
    turned = own * load(cos + angle, real) + tl.where(at < size // 2, -other, other) * load(sin + angle, real)
    if head < heads:
        tl.store(queries + (token * heads + head) * size + at, turned, real)
    else:
        slot = tl.load(slots + token)
        keys = pool + slot // block * stride + ((head - heads) * 2 * block + slot % block) * size + at
        tl.store(keys, turned, real)
        tl.store(keys + block * size, load(source + key_heads * size + at, real), real)


@triton.jit(do_not_specialize=["width", "strands", "tiles"])
def _attend(
    queries: tensor, sums: tensor, pool: tensor, stride: tensor, spans: tensor, tables: tensor, width: tensor,
    window: tensor, strands: tensor, tiles: tensor, tile: constexpr, heads: constexpr, key_heads: constexpr,
    size: constexpr, padded: constexpr, block: constexpr,
) -> None:  # fmt: skip
    """A running softmax. `sums` gets the weighted values, then the peak of the scores and the total of the weights."""
    span, key_head, strand = spans + tl.program_id(0) // tiles * 4, tl.program_id(1), tl.program_id(2)
    first, count, position, table = tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)
    group: constexpr = heads // key_heads
    first_row, at, place = tl.program_id(0) % tiles * tile, tl.arange(0, padded), tl.arange(0, block)
    if first_row < count * group:
        rows = first_row + tl.arange(0, tile)
        which, own = (first + rows // group) * heads + key_head * group + rows % group, position + rows // group
        real = (rows < count * group)[:, None] & (at < size)[None, :]
        query = tl.load(queries + which[:, None] * size + at[None, :], real, 0.0)
        peak, total = tl.full([tile], -1e29, tl.float32), tl.zeros([tile], tl.float32)
        mixed = tl.zeros([tile, padded], tl.float32)
        oldest, end = tl.maximum(position - window + 1, 0) // block, position + count
        for index in range(oldest + strand, tl.cdiv(end, block), strands):
            start = pool + tl.load(tables + table * width + index) * stride + key_head * 2 * block * size
            positions, cells = index * block + place, start + place[:, None] * size + at[None, :]
            filled = (positions < end)[:, None] & (at < size)[None, :]
            scores = tl.dot(query, tl.trans(tl.load(cells, filled, 0.0)), input_precision="ieee") * size**-0.5
            age = own[:, None] - positions[None, :]
            scores = tl.where((age >= 0) & (age < window), scores, -1e30)
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
            values = tl.load(cells + block * size, filled, 0.0)
            mixed = mixed * fade[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
            peak, total = higher, total * fade + tl.sum(weights, 1)
        target = sums + (which * strands + strand) * (size + 2)
        tl.store(target[:, None] + at[None, :], mixed, real)
        tl.store(target + size, peak, rows < count * group)
        tl.store(target + size + 1, total, rows < count * group)


@triton.jit(do_not_specialize=["strands"])
def _join_strands(
    sums: tensor, out: tensor, strands: tensor, most: constexpr, size: constexpr, padded: constexpr
) -> None:
    strand, at = tl.arange(0, most), tl.arange(0, padded)
    used, source = strand < strands, sums + (tl.program_id(0) * strands + strand) * (size + 2)
    peaks = tl.load(source + size, used, -1e30)
    shares = tl.exp(peaks - tl.max(peaks))
    mixed = tl.sum(shares[:, None] * load(source[:, None] + at[None, :], used[:, None] & (at < size)[None, :]), 0)
    tl.store(out + tl.program_id(0) * size + at, mixed / tl.sum(shares * load(source + size + 1, used)), at < size)
