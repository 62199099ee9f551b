"""RWKV's token shift and its recurrences, on the CPU's pool of states.

A program keeps its part of a memory in registers while it goes through a run, be that one token or a chunk of a prompt.
"""

from typing import Any, Final

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from modules.kernels.cpu.recurrence import HEAD_EPSILON, SLOWEST_DECAY
from modules.kernels.gpu.rows import load, standardised
from modules.kernels.plans import RunPlan

_STRETCH: Final = 128
_HEAD_EPSILON: Final = constexpr(HEAD_EPSILON)
_SLOWEST_DECAY: Final = constexpr(float(SLOWEST_DECAY))


def shift(rows: Any, shares: Any, pool: Any, layer: int, which: int, plan: RunPlan) -> Any:
    (tokens, width), runs = rows.shape, len(plan.runs)
    out, states = rows.new_empty(len(shares), tokens, width), (pool[:, layer, which * width :], pool.stride(0))
    grid = (tokens - runs + 1, runs, triton.cdiv(width, 8 * _STRETCH))
    _shift[grid](rows, shares, out, *states, *plan, tokens, len(shares), width, 8 * _STRETCH)
    return out


def recur(rows: tuple[Any, ...], vectors: Any, heads: int, pool: Any, layer: int, plan: RunPlan) -> Any:
    out, width = torch.empty_like(rows[0]), rows[0].shape[1]
    common = (vectors, out, pool[:, layer, 2 * width :], pool.stride(0), *plan, width)
    if heads:
        size, rates = width // heads, rows[5] if len(rows) == 6 else None
        _recur_in_heads[len(plan.runs), heads](*rows[:5], rates, *common, size, triton.next_power_of_2(size))
    else:
        _recur_4[len(plan.runs), triton.cdiv(width, _STRETCH)](*rows, *common, _STRETCH)
    return out


@triton.jit
def _run(runs: tensor, index: tensor) -> tensor:
    return tl.load(runs + 3 * index), tl.load(runs + 3 * index + 1), tl.load(runs + 3 * index + 2)


@triton.jit(do_not_specialize=["tokens"])
def _shift(
    rows: tensor, shares: tensor, out: tensor, pool: tensor, stride: tensor, runs: tensor, keep: tensor, tokens: tensor,
    kinds: constexpr, width: constexpr, stretch: constexpr,
) -> None:  # fmt: skip
    first, count, source = _run(runs, tl.program_id(1))
    step, at = tl.program_id(0), tl.program_id(2) * stretch + tl.arange(0, stretch)
    if step < count:
        token, real = first + step, at < width
        row, slot = load(rows + token * width + at, real), tl.load(keep + token)
        before = load(rows + (token - 1) * width + at, real & (step > 0))
        before += load(pool + source * stride + at, real & (step == 0))
        for kind in tl.static_range(kinds):
            moved = row + (before - row) * load(shares + kind * width + at, real)
            tl.store(out + (kind * tokens + token) * width + at, moved, real)
        tl.store(pool + slot * stride + at, row, real & (slot >= 0))


@triton.jit
def _recur_4(
    receptances: tensor, keys: tensor, values: tensor, vectors: tensor, out: tensor, pool: tensor, stride: tensor,
    runs: tensor, keep: tensor, width: constexpr, stretch: constexpr,
) -> None:  # fmt: skip
    first, count, source = _run(runs, tl.program_id(0))
    at = tl.program_id(1) * stretch + tl.arange(0, stretch)
    real, memory = at < width, pool + source * stride + at
    decay, bonus = tl.exp(load(vectors + at, real)), load(vectors + width + at, real)
    sums, totals = load(memory, real), load(memory + width, real)
    peaks = tl.where(totals != 0, load(memory + 2 * width, real), -1e30)
    for token in range(first, first + count):
        row, slot = token * width + at, tl.load(keep + token)
        key, value = load(keys + row, real), load(values + row, real)
        top = tl.maximum(peaks, bonus + key)
        old, new = tl.exp(peaks - top), tl.exp(bonus + key - top)
        average = (old * sums + new * value) / (old * totals + new)
        tl.store(out + row, tl.sigmoid(load(receptances + row, real)) * average, real)
        top = tl.maximum(peaks - decay, key)
        old, new = tl.exp(peaks - decay - top), tl.exp(key - top)
        sums, totals, peaks = old * sums + new * value, old * totals + new, top
        if slot >= 0:
            tl.store(pool + slot * stride + at, sums, real)
            tl.store(pool + slot * stride + width + at, totals, real)
            tl.store(pool + slot * stride + 2 * width + at, peaks, real)


@triton.jit
def _recur_in_heads(
    receptances: tensor, keys: tensor, values: tensor, gates: tensor, decays: tensor, rates: tensor, vectors: tensor,
    out: tensor, pool: tensor, stride: tensor, runs: tensor, keep: tensor, width: constexpr, size: constexpr,
    padded: constexpr,
) -> None:  # fmt: skip
    """RWKV-7 if there are `rates`, and else RWKV-6. A head's memory is [key, value]."""
    first, count, source = _run(runs, tl.program_id(0))
    head, at = tl.program_id(1), tl.arange(0, padded)
    real, part = at < size, head * size + at
    cells, real_cells = part[:, None] * size + at[None, :], real[:, None] & real[None, :]
    memory = load(pool + source * stride + cells, real_cells)
    weight, bias = load(vectors + part, real), load(vectors + width + part, real)
    third, fourth = load(vectors + 2 * width + part, real), load(vectors + 3 * width + part, real)
    for token in range(first, first + count):
        row, slot = token * width + part, tl.load(keep + token)
        receptance, key, value = load(receptances + row, real), load(keys + row, real), load(values + row, real)
        gate, decay = load(gates + row, real), load(decays + row, real)
        if rates is None:
            read = tl.sum(receptance[:, None] * memory, 0) + tl.sum(receptance * fourth * key) * value
            memory = tl.exp(-tl.exp(third + decay))[:, None] * memory + key[:, None] * value[None, :]
            result = (standardised(read, real, size, _HEAD_EPSILON) * weight + bias) * gate * tl.sigmoid(gate)
        else:
            rate, removal = load(rates + row, real), key * third
            added = key * (1 + (rate - 1) * fourth)
            recalled = tl.sum(removal[:, None] * memory, 0) / tl.maximum(tl.sum(removal * removal), 1e-24)
            memory = tl.exp(decay * _SLOWEST_DECAY)[:, None] * memory + added[:, None] * value[None, :]
            memory -= (removal * rate)[:, None] * recalled[None, :]
            read = standardised(tl.sum(receptance[:, None] * memory, 0), real, size, _HEAD_EPSILON) * weight + bias
            result = (read + tl.sum(receptance * added * load(vectors + 4 * width + part, real)) * value) * gate
        tl.store(out + row, result, real)
        if slot >= 0:
            tl.store(pool + slot * stride + cells, memory, real_cells)
