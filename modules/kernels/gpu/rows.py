"""Ops that work on each row by itself: norms and activations."""

from typing import Final

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from modules.kernels.cpu.rows import GELU_CUBIC, GELU_SLOPE
from modules.kernels.layer_options import Glu

_TILE: Final = 1024
_GELU_SLOPE, _GELU_CUBIC = constexpr(float(GELU_SLOPE)), constexpr(float(GELU_CUBIC))


def norm(rows: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    """Return the RMS norm, or the layer norm if `weight` has the bias as a second row."""
    out, width = torch.empty_like(rows), rows.shape[1]
    _norm[len(rows),](rows, weight, out, epsilon, width, triton.next_power_of_2(width), weight.ndim == 2, num_warps=8)
    return out


def glu(rows: torch.Tensor, activation: Glu) -> torch.Tensor:
    """Compute `Ops.glu`."""
    out = rows.new_empty(len(rows), rows.shape[1] // 2)
    _glu[len(rows), triton.cdiv(out.shape[1], _TILE)](rows, out, *activation, out.shape[1], _TILE)
    return out


@triton.jit
def load(pointers: tensor, mask: tensor) -> tensor:
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def standardised(values: tensor, mask: tensor, count: tensor, epsilon: tensor) -> tensor:
    centred = tl.where(mask, values - tl.sum(values) / count, 0.0)
    return centred * tl.rsqrt(tl.sum(centred * centred) / count + epsilon)


@triton.jit
def _norm(
    rows: tensor, weight: tensor, out: tensor, epsilon: tensor, width: constexpr, padded: constexpr, centred: constexpr
) -> None:
    at, start = tl.arange(0, padded), tl.program_id(0) * width
    mask = at < width
    row = load(rows + start + at, mask)
    if centred:
        row = standardised(row, mask, width, epsilon) * load(weight + at, mask) + load(weight + width + at, mask)
    else:
        row = row * tl.rsqrt(tl.sum(row * row) / width + epsilon) * load(weight + at, mask)
    tl.store(out + start + at, row, mask)


@triton.jit
def _glu(
    rows: tensor, out: tensor, kind: constexpr, slope: constexpr, limit: constexpr, width: constexpr, tile: constexpr
) -> None:
    row, at = tl.program_id(0), tl.program_id(1) * tile + tl.arange(0, tile)
    gates, values = load(rows + 2 * row * width + at, at < width), load(rows + (2 * row + 1) * width + at, at < width)
    if kind == "clamped":
        gates, values = tl.minimum(gates, limit), tl.clamp(values, -limit, limit) + 1
    logits = _GELU_SLOPE * (gates + _GELU_CUBIC * gates * gates * gates) if kind == "gelu" else slope * gates
    tl.store(out + row * width + at, gates * tl.sigmoid(logits) * values, at < width)
