"""Sampling on the GPU, so that one number a row comes back. The noise equals that of `engine/sampling/noise.py`."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Final

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from modules.kernels.gpu.transfers import upload
from modules.kernels.sampling_params import SAMPLING_FAILED, DeviceSamplingParams

_TILE: Final = 1024
_GOLDEN: Final = constexpr(0x9E3779B97F4A7C15)


def sample(logits: torch.Tensor, params: Sequence[DeviceSamplingParams | None]) -> list[Any]:
    """Return a token for each row with parameters, and the logits of the others. A pass synchronises only here."""
    sampled = [row for row, own in enumerate(params) if own is not None]
    whole = [row for row, own in enumerate(params) if own is None]
    rows = [logits[upload(np.array(which, np.int64), logits.device)].float() for which in (sampled, whole)]
    tokens = _choose(rows[0], [own for own in params if own]) if sampled else rows[0].flatten()
    both = torch.cat([tokens.float(), rows[1].flatten()]).cpu().numpy()  # float32 holds every token id
    results = [*both[: len(sampled)].astype(int).tolist(), *both[len(sampled) :].reshape(rows[1].shape)]
    return [result for _, result in sorted(zip(sampled + whole, results, strict=True), key=lambda pair: pair[0])]


def _choose(logits: torch.Tensor, params: Sequence[DeviceSamplingParams]) -> torch.Tensor:
    (count, width), flat, send = logits.shape, logits.view(-1), partial(upload, device=logits.device)
    each: Any = DeviceSamplingParams(*zip(*params, strict=True))  # each field has a value for every row

    def cells(tokens: Sequence[Any]) -> torch.Tensor:
        return send(np.concatenate([own + row * width for row, own in enumerate(tokens)]))

    if any(map(len, each.repeated_tokens)):
        repeated, counts = cells(each.repeated_tokens), [*map(len, each.repeated_tokens)]
        penalty = send(np.repeat(np.float32(each.repetition_penalty), counts))
        before = flat[repeated]
        flat.scatter_(0, repeated, torch.where(before < 0, before * penalty, before / penalty))
    flat.index_add_(0, cells(each.lowered_tokens), send(np.concatenate(each.lowered_by, dtype=np.float32)), alpha=-1)
    values = np.array([each.temperature, each.top_k, each.top_p, each.min_p], np.float32)
    temperature, top_k, top_p, min_p = send(values)[..., None]
    logits /= temperature
    peak = logits.amax(1, keepdim=True)
    floor = peak + min_p.log()
    if any(own.top_k or own.top_p < 1 for own in params):
        floor = torch.maximum(floor, _floor_by_rank(logits, top_k.long(), top_p))
    keys = send(np.array([key or 0 for key in each.noise_key], np.uint64).view(np.int64))
    noisy = send(np.array([key is not None for key in each.noise_key]))
    scores = torch.empty_like(logits, dtype=torch.float64)
    _add_noise[triton.cdiv(width, _TILE), count](logits, floor, keys, noisy, scores, width, _TILE)
    return torch.where(peak[:, 0].isfinite(), scores.argmax(1), SAMPLING_FAILED)


def _floor_by_rank(logits: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor) -> torch.Tensor:
    """Return each row's lowest logit that survives top-k and top-p."""
    ranked, last = logits.sort(descending=True).values, logits.shape[1] - 1
    floor = ranked.gather(1, torch.where(top_k > 0, top_k - 1, last).clamp(max=last))
    mass = ranked.masked_fill(ranked < floor, -torch.inf).softmax(1).cumsum(1, dtype=torch.float64)
    needed = torch.where(top_p < 1, (mass < top_p).sum(1, keepdim=True), last).clamp(max=last)
    return torch.maximum(floor, ranked.gather(1, needed))


@triton.jit
def _add_noise(
    logits: tensor, floors: tensor, keys: tensor, noisy: tensor, scores: tensor, width: constexpr, tile: constexpr
) -> None:
    row, token = tl.program_id(1), tl.program_id(0) * tile + tl.arange(0, tile)
    bits = (token + 1).to(tl.uint64) * _GOLDEN + tl.load(keys + row).to(tl.uint64, bitcast=True)
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    uniform = (((bits ^ bits >> 31) >> 12).to(tl.float64) + 0.5) * 2.0**-52  # so 1 - uniform is exact
    logit = tl.load(logits + row * width + token, token < width, 0.0)
    score = logit.to(tl.float64) - tl.where(tl.load(noisy + row), tl.log(-tl.log(1 - uniform)), 0.0)
    tl.store(
        scores + row * width + token, tl.where(logit >= tl.load(floors + row), score, float("-inf")), token < width
    )
