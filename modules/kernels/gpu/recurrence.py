"""RWKV's token shift and WKV recurrences. The pool of states has the same layout as on a CPU.

A program keeps its part of a state in registers for all of a sequence's tokens, in decode and in prefill.
"""

from typing import Final

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from modules.kernels.cpu.recurrence import HEAD_EPSILON, SLOWEST_DECAY
from modules.kernels.gpu.rows import load, standardised
from modules.kernels.plans import RecurrencePlan

_TILE: Final = 128
_HEAD_EPSILON: Final = constexpr(HEAD_EPSILON)
_SLOWEST_DECAY: Final = constexpr(float(SLOWEST_DECAY))


def token_shift(
    rows: torch.Tensor,
    mixes: torch.Tensor,
    pool: torch.Tensor,
    layer: int,
    which: int,
    plan: RecurrencePlan[torch.Tensor],
) -> torch.Tensor:
    (tokens, width), slices = rows.shape, len(plan.slices)
    out, states = rows.new_empty(len(mixes), tokens, width), (pool[:, layer, which * width :], pool.stride(0))
    grid = (tokens - slices + 1, slices, triton.cdiv(width, 8 * _TILE))
    _token_shift[grid](rows, mixes, out, *states, *plan, tokens, len(mixes), width, 8 * _TILE)
    return out


def wkv(
    rows: tuple[torch.Tensor, ...],
    vectors: torch.Tensor,
    heads: int,
    pool: torch.Tensor,
    layer: int,
    plan: RecurrencePlan[torch.Tensor],
) -> torch.Tensor:
    out, width = torch.empty_like(rows[0]), rows[0].shape[1]
    common = (vectors, out, pool[:, layer, 2 * width :], pool.stride(0), *plan, width)
    if heads:
        size, rates = width // heads, rows[5] if len(rows) == 6 else None
        _wkv_in_heads[len(plan.slices), heads](*rows[:5], rates, *common, size, triton.next_power_of_2(size))
    else:
        _wkv_4[len(plan.slices), triton.cdiv(width, _TILE)](*rows, *common, _TILE)
    return out


@triton.jit
def load_slice(slices: tensor, index: tensor) -> tensor:
    return tl.load(slices + 3 * index), tl.load(slices + 3 * index + 1), tl.load(slices + 3 * index + 2)


@triton.jit(do_not_specialize=["tokens"])
def _token_shift(
    rows: tensor, mixes: tensor, out: tensor, pool: tensor, stride: tensor, slices: tensor, target_slots: tensor,
    tokens: tensor, mix_count: constexpr, width: constexpr, tile: constexpr,
) -> None:  # fmt: skip
    first, count, source = load_slice(slices, tl.program_id(1))
    step, at = tl.program_id(0), tl.program_id(2) * tile + tl.arange(0, tile)
    if step < count:
        token, mask = first + step, at < width
        row, slot = load(rows + token * width + at, mask), tl.load(target_slots + token)
        before = load(rows + (token - 1) * width + at, mask & (step > 0))
        before += load(pool + source * stride + at, mask & (step == 0))
        for mix in tl.static_range(mix_count):
            moved = row + (before - row) * load(mixes + mix * width + at, mask)
            tl.store(out + (mix * tokens + token) * width + at, moved, mask)
        tl.store(pool + slot * stride + at, row, mask & (slot >= 0))


@triton.jit
def _wkv_4(
    receptances: tensor, keys: tensor, values: tensor, vectors: tensor, out: tensor, pool: tensor, stride: tensor,
    slices: tensor, target_slots: tensor, width: constexpr, tile: constexpr,
) -> None:  # fmt: skip
    first, count, source = load_slice(slices, tl.program_id(0))
    at = tl.program_id(1) * tile + tl.arange(0, tile)
    mask, state = at < width, pool + source * stride + at
    decay, bonus = tl.exp(load(vectors + at, mask)), load(vectors + width + at, mask)
    sums, totals = load(state, mask), load(state + width, mask)
    peaks = tl.where(totals != 0, load(state + 2 * width, mask), -1e30)
    for token in range(first, first + count):
        row, slot = token * width + at, tl.load(target_slots + token)
        key, value = load(keys + row, mask), load(values + row, mask)
        top = tl.maximum(peaks, bonus + key)
        old, new = tl.exp(peaks - top), tl.exp(bonus + key - top)
        average = (old * sums + new * value) / (old * totals + new)
        tl.store(out + row, tl.sigmoid(load(receptances + row, mask)) * average, mask)
        top = tl.maximum(peaks - decay, key)
        old, new = tl.exp(peaks - decay - top), tl.exp(key - top)
        sums, totals, peaks = old * sums + new * value, old * totals + new, top
        if slot >= 0:
            tl.store(pool + slot * stride + at, sums, mask)
            tl.store(pool + slot * stride + width + at, totals, mask)
            tl.store(pool + slot * stride + 2 * width + at, peaks, mask)


@triton.jit
def _wkv_in_heads(
    receptances: tensor, keys: tensor, values: tensor, gates: tensor, decays: tensor, rates: tensor, vectors: tensor,
    out: tensor, pool: tensor, stride: tensor, slices: tensor, target_slots: tensor, width: constexpr, size: constexpr,
    padded: constexpr,
) -> None:  # fmt: skip
    """Run RWKV-7's WKV if there are `rates`, and else RWKV-6's. A head's state is [key, value]."""
    first, count, source = load_slice(slices, tl.program_id(0))
    head, at = tl.program_id(1), tl.arange(0, padded)
    mask, part = at < size, head * size + at
    cells, cell_mask = part[:, None] * size + at[None, :], mask[:, None] & mask[None, :]
    state = load(pool + source * stride + cells, cell_mask)
    weight, bias = load(vectors + part, mask), load(vectors + width + part, mask)
    third, fourth = load(vectors + 2 * width + part, mask), load(vectors + 3 * width + part, mask)
    for token in range(first, first + count):
        row, slot = token * width + part, tl.load(target_slots + token)
        receptance, key, value = load(receptances + row, mask), load(keys + row, mask), load(values + row, mask)
        gate, decay = load(gates + row, mask), load(decays + row, mask)
        if rates is None:
            read = tl.sum(receptance[:, None] * state, 0) + tl.sum(receptance * fourth * key) * value
            state = tl.exp(-tl.exp(third + decay))[:, None] * state + key[:, None] * value[None, :]
            result = (standardised(read, mask, size, _HEAD_EPSILON) * weight + bias) * gate * tl.sigmoid(gate)
        else:
            rate, removal = load(rates + row, mask), key * third
            added = key * (1 + (rate - 1) * fourth)
            recalled = tl.sum(removal[:, None] * state, 0) / tl.maximum(tl.sum(removal * removal), 1e-24)
            state = tl.exp(decay * _SLOWEST_DECAY)[:, None] * state + added[:, None] * value[None, :]
            state -= (removal * rate)[:, None] * recalled[None, :]
            read = standardised(tl.sum(receptance[:, None] * state, 0), mask, size, _HEAD_EPSILON) * weight + bias
            result = (read + tl.sum(receptance * added * load(vectors + 4 * width + part, mask)) * value) * gate
        tl.store(out + row, result, mask)
        if slot >= 0:
            tl.store(pool + slot * stride + cells, state, cell_mask)
