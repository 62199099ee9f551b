"""The recurrent layers of hybrid models: the short convolution, and the gated delta rule."""

from typing import Final

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from modules.kernels.cpu.linear_attention import L2_EPSILON
from modules.kernels.gpu.recurrence import load_slice
from modules.kernels.gpu.rows import load
from modules.kernels.layer_options import DeltaRule
from modules.kernels.plans import RecurrencePlan

_COLUMNS: Final = 1024  # in a program of the convolution
_VALUES: Final = 16  # in a program of the delta rule, where each value's part of a state is independent
_L2_EPSILON: Final = constexpr(L2_EPSILON)


def short_conv(
    rows: torch.Tensor,
    weights: torch.Tensor,
    silu: bool,
    pool: torch.Tensor,
    layer: int,
    plan: RecurrencePlan[torch.Tensor],
) -> torch.Tensor:
    """Compute `Ops.short_conv`."""
    (taps, width), slices = weights.shape, len(plan.slices)
    out, grid = rows.new_empty(len(rows), width), (len(rows) - slices + 1, slices, triton.cdiv(width, _COLUMNS))
    _short_conv[grid](
        rows, weights, out, pool[:, layer], pool.stride(0), *plan, rows.shape[1], taps, width, silu, _COLUMNS
    )
    return out


def delta_rule(
    qkv: torch.Tensor,
    gates: torch.Tensor,
    rule: DeltaRule[torch.Tensor],
    pool: torch.Tensor,
    layer: int,
    plan: RecurrencePlan[torch.Tensor],
) -> torch.Tensor:
    """Compute `Ops.delta_rule`."""
    (key_heads, key_size, size, is_tiled, decays, norm, epsilon), heads = rule, rule.decays.shape[1]
    out, states = qkv.new_empty(len(qkv), heads * size), (pool[:, layer, -heads * key_size * size :], pool.stride(0))
    layout = (gates.shape[1], heads, size)
    keys = (key_heads, key_size, triton.next_power_of_2(key_size), is_tiled, _VALUES)
    _delta_rule[len(plan.slices), heads, size // _VALUES](
        qkv, gates, decays, out, *states, *plan, *layout, *keys, num_warps=1
    )
    _gated_norm[len(qkv), heads](out, gates, norm, epsilon, *layout, triton.next_power_of_2(size), num_warps=1)
    return out


@triton.jit
def _short_conv(
    rows: tensor, weights: tensor, out: tensor, pool: tensor, stride: tensor, slices: tensor, target_slots: tensor,
    row_width: constexpr, taps: constexpr, width: constexpr, silu: constexpr, tile: constexpr,
) -> None:  # fmt: skip
    first, count, source = load_slice(slices, tl.program_id(1))
    step, at = tl.program_id(0), tl.program_id(2) * tile + tl.arange(0, tile)
    if step < count:
        mask, slot, total = at < width, tl.load(target_slots + first + step), tl.zeros([tile], tl.float32)
        for tap in tl.static_range(taps):
            own = step - (taps - 1) + tap
            inputs = load(rows + (first + own) * row_width + at, mask & (own >= 0))
            inputs += load(pool + source * stride + (taps - 1 + own) * width + at, mask & (own < 0))
            total += inputs * load(weights + tap * width + at, mask)
            if tap:
                tl.store(pool + slot * stride + (tap - 1) * width + at, inputs, mask & (slot >= 0))
        tl.store(out + (first + step) * width + at, total * tl.sigmoid(total) if silu else total, mask)


@triton.jit
def _delta_rule(
    qkv: tensor, gates: tensor, decays: tensor, out: tensor, pool: tensor, stride: tensor, slices: tensor,
    target_slots: tensor, gate_width: constexpr, heads: constexpr, size: constexpr, key_heads: constexpr,
    key_size: constexpr, padded: constexpr, is_tiled: constexpr, tile: constexpr,
) -> None:  # fmt: skip
    """Run some of one head's values over one sequence. The state is [value, key], and stays in registers."""
    first, count, source = load_slice(slices, tl.program_id(0))
    head, at = tl.program_id(1), tl.arange(0, padded)
    key_head, mask = head % key_heads if is_tiled else head // (heads // key_heads), at < key_size
    values = head * size + tl.program_id(2) * tile + tl.arange(0, tile)
    cells = values[:, None] * key_size + at[None, :]
    state = load(pool + source * stride + cells, mask[None, :])
    rate, time_bias = tl.load(decays + head), tl.load(decays + heads + head)
    for token in range(first, first + count):
        row, own = qkv + token * (2 * key_heads * key_size + heads * size), gates + (token + 1) * gate_width + head
        query = load(row + key_head * key_size + at, mask)
        key = load(row + (key_heads + key_head) * key_size + at, mask)
        value, slot = tl.load(row + 2 * key_heads * key_size + values).to(tl.float32), tl.load(target_slots + token)
        strength, time = tl.sigmoid(tl.load(own - 2 * heads).to(tl.float32)), tl.load(own - heads) + time_bias
        query *= tl.rsqrt(tl.sum(query * query) + _L2_EPSILON) * key_size**-0.5
        key *= tl.rsqrt(tl.sum(key * key) + _L2_EPSILON)
        state *= tl.exp(-rate * tl.where(time > 20, time, tl.log(1 + tl.exp(time))))
        state += ((value - tl.sum(state * key[None, :], 1)) * strength)[:, None] * key[None, :]
        tl.store(out + token * heads * size + values, tl.sum(state * query[None, :], 1))
        if slot >= 0:
            tl.store(pool + slot * stride + cells, state, mask[None, :])


@triton.jit
def _gated_norm(
    out: tensor, gates: tensor, weight: tensor, epsilon: tensor, gate_width: constexpr, heads: constexpr,
    size: constexpr, padded: constexpr,
) -> None:  # fmt: skip
    token, head, at = tl.program_id(0), tl.program_id(1), tl.arange(0, padded)
    cells, mask = out + (token * heads + head) * size + at, at < size
    row, gate = load(cells, mask), load(gates + (token + 1) * gate_width - 2 * heads - (heads - head) * size + at, mask)
    normed = row * tl.rsqrt(tl.sum(row * row) / size + epsilon) * load(weight + at, mask)
    tl.store(cells, normed * gate * tl.sigmoid(gate), mask)
