"""Sampling on the GPU, so that one number a row comes back. The noise equals that of `engine/sampling/noise.py`."""

from collections.abc import Sequence
from typing import Any, Final

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from modules.kernels.gpu.transfers import Staging
from modules.kernels.sampling_params import SAMPLING_FAILED, DeviceSamplingParams

_TILE: Final = 1024
_FAILED: Final = constexpr(SAMPLING_FAILED)
_GOLDEN: Final = constexpr(0x9E3779B97F4A7C15)


def sample(logits: torch.Tensor, params: Sequence[DeviceSamplingParams | None]) -> list[Any]:
    """Return a token for each row with parameters, and the logits of the others. A pass synchronises only here."""
    sampled = [row for row, own in enumerate(params) if own is not None]
    whole = [row for row, own in enumerate(params) if own is None]
    if not sampled:
        return list(logits.to("cpu", torch.float32, copy=True).numpy())
    if not whole:
        return list(_choose(logits.to(torch.float32, copy=True), [own for own in params if own]).tolist())
    rows = Staging([np.array(sampled), np.array(whole)], logits.device).tensors
    results = [*sample(logits[rows[0]], [own for own in params if own]), *sample(logits[rows[1]], [None] * len(whole))]
    return [result for _, result in sorted(zip(sampled + whole, results, strict=True), key=lambda pair: pair[0])]


def _choose(logits: torch.Tensor, params: Sequence[DeviceSamplingParams]) -> torch.Tensor:
    (count, width), flat = logits.shape, logits.view(-1)
    each: Any = DeviceSamplingParams(*zip(*params, strict=True))  # each field has a value for every row

    def cells(tokens: Sequence[Any]) -> Any:
        return np.concatenate([own + row * width for row, own in enumerate(tokens)])

    arrays = [
        cells(each.repeated_tokens),
        np.repeat(np.float32(each.repetition_penalty), [*map(len, each.repeated_tokens)]),
        cells(each.lowered_tokens),
        np.concatenate(each.lowered_by, dtype=np.float32),
        np.array([each.temperature, each.top_k, each.top_p, each.min_p], np.float32)[..., None],
        np.array([(key or 0, key is not None) for key in each.noise_key], np.uint64).view(np.int64),
    ]
    repeated, penalty, lowered, lowered_by, values, keys = Staging(arrays, logits.device).tensors
    if len(repeated):
        before = flat[repeated]
        flat.scatter_(0, repeated, torch.where(before < 0, before * penalty, before / penalty))
    flat.index_add_(0, lowered, lowered_by, alpha=-1)
    temperature, top_k, top_p, min_p = values
    logits /= temperature
    peak = logits.amax(1, keepdim=True)
    floor = peak + min_p.log()
    if any(own.top_k or own.top_p < 1 for own in params):
        floor = torch.maximum(floor, _floor_by_rank(logits, top_k.long(), top_p))
    tiles = triton.cdiv(width, _TILE)
    scores, winners = logits.new_empty(count, tiles, dtype=torch.float64), keys.new_empty(count, tiles)
    _best_of_tile[tiles, count](logits, peak, floor, keys, scores, winners, width, _TILE)
    return winners.gather(1, scores.argmax(1, keepdim=True))[:, 0]


def _floor_by_rank(logits: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor) -> torch.Tensor:
    """Return each row's lowest logit that survives top-k and top-p."""
    ranked, last = logits.sort(descending=True).values, logits.shape[1] - 1
    floor = ranked.gather(1, torch.where(top_k > 0, top_k - 1, last).clamp(max=last))
    mass = ranked.masked_fill(ranked < floor, -torch.inf).softmax(1).cumsum(1, dtype=torch.float64)
    needed = torch.where(top_p < 1, (mass < top_p).sum(1, keepdim=True), last).clamp(max=last)
    return torch.maximum(floor, ranked.gather(1, needed))


@triton.jit
def _best_of_tile(
    logits: tensor, peaks: tensor, floors: tensor, keys: tensor, scores: tensor, winners: tensor, width: constexpr,
    tile: constexpr,
) -> None:  # fmt: skip
    """Add Gumbel noise to a tile of a row's logits, and store the highest score with its token."""
    row, token = tl.program_id(1), tl.program_id(0) * tile + tl.arange(0, tile)
    bits = (token + 1).to(tl.uint64) * _GOLDEN + tl.load(keys + 2 * row).to(tl.uint64, bitcast=True)
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    uniform = (((bits ^ bits >> 31) >> 12).to(tl.float64) + 0.5) * 2.0**-52  # so 1 - uniform is exact
    logit = tl.load(logits + row * width + token, token < width, float("-inf"))
    score = logit.to(tl.float64) - tl.where(tl.load(keys + 2 * row + 1) != 0, tl.log(-tl.log(1 - uniform)), 0.0)
    best, index = tl.max(tl.where(logit >= tl.load(floors + row), score, float("-inf")), 0, return_indices=True)
    cell, is_finite = row * tl.num_programs(0) + tl.program_id(0), tl.abs(tl.load(peaks + row)) < float("inf")
    tl.store(scores + cell, best)
    tl.store(winners + cell, tl.where(is_finite, tl.program_id(0) * tile + index, _FAILED))
