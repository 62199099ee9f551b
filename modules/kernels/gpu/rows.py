"""Ops that work on each row by itself: norms and activations."""

from typing import Final

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

_STRETCH: Final = 1024


def norm(rows: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    """RMS norm, or layer norm if `weight` has the bias as a second row."""
    out, width = torch.empty_like(rows), rows.shape[1]
    _norm[len(rows),](rows, weight, out, epsilon, width, triton.next_power_of_2(width), weight.ndim == 2, num_warps=8)
    return out


def swiglu(rows: torch.Tensor) -> torch.Tensor:
    """Each row is its gates, then its values."""
    out = rows.new_empty(len(rows), rows.shape[1] // 2)
    _swiglu[len(rows), triton.cdiv(out.shape[1], _STRETCH)](rows, out, out.shape[1], _STRETCH)
    return out


@triton.jit
def load(pointers: tensor, mask: tensor) -> tensor:
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def standardised(values: tensor, real: tensor, count: tensor, epsilon: tensor) -> tensor:
    centred = tl.where(real, values - tl.sum(values) / count, 0.0)
    return centred * tl.rsqrt(tl.sum(centred * centred) / count + epsilon)


@triton.jit
def _norm(
    rows: tensor, weight: tensor, out: tensor, epsilon: tensor, width: constexpr, padded: constexpr, centred: constexpr
) -> None:
    at, start = tl.arange(0, padded), tl.program_id(0) * width
    real = at < width
    row = load(rows + start + at, real)
    if centred:
        row = standardised(row, real, width, epsilon) * load(weight + at, real) + load(weight + width + at, real)
    else:
        row = row * tl.rsqrt(tl.sum(row * row) / width + epsilon) * load(weight + at, real)
    tl.store(out + start + at, row, real)


@triton.jit
def _swiglu(rows: tensor, out: tensor, width: constexpr, stretch: constexpr) -> None:
    row, at = tl.program_id(0), tl.program_id(1) * stretch + tl.arange(0, stretch)
    gates, values = load(rows + 2 * row * width + at, at < width), load(rows + (2 * row + 1) * width + at, at < width)
    tl.store(out + row * width + at, gates * tl.sigmoid(gates) * values, at < width)
