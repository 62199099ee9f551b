"""Draw tokens where their logits are, so that one number a row comes back. The noise is that of `engine/noise.py`."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Final

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from modules.kernels.gpu.transfers import upload
from modules.kernels.sampling_params import FAILED, Draw

_STRETCH: Final = 1024
_GOLDEN: Final = constexpr(0x9E3779B97F4A7C15)


def sample(logits: torch.Tensor, draws: Sequence[Draw | None]) -> list[Any]:
    """The pass's only wait for the GPU is here: tokens and whole rows come back together."""
    drawn, whole = ([row for row, draw in enumerate(draws) if (draw is None) is kind] for kind in (False, True))
    rows = [logits[upload(np.array(which, np.int64), logits.device)].float() for which in (drawn, whole)]
    tokens = _choose(rows[0], [draw for draw in draws if draw]) if drawn else rows[0].flatten()
    both = torch.cat([tokens.float(), rows[1].flatten()]).cpu().numpy()  # float32 holds every token id
    results = [*both[: len(drawn)].astype(int).tolist(), *both[len(drawn) :].reshape(rows[1].shape)]
    return [result for _, result in sorted(zip(drawn + whole, results, strict=True), key=lambda pair: pair[0])]


def _choose(logits: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
    (count, width), flat, send = logits.shape, logits.view(-1), partial(upload, device=logits.device)
    each: Any = Draw(*zip(*draws, strict=True))

    def cells(tokens: Sequence[Any]) -> torch.Tensor:
        return send(np.concatenate([own + row * width for row, own in enumerate(tokens)]))

    if any(map(len, each.repeated)):
        repeated, penalty = cells(each.repeated), send(np.repeat(np.float32(each.penalty), [*map(len, each.repeated)]))
        before = flat[repeated]
        flat.scatter_(0, repeated, torch.where(before < 0, before * penalty, before / penalty))
    flat.index_add_(0, cells(each.lowered), send(np.concatenate(each.amounts, dtype=np.float32)), alpha=-1)
    knobs = np.array([each.temperature, each.top_k, each.top_p, each.min_p], np.float32)
    temperature, top_k, top_p, min_p = send(knobs)[..., None]
    logits /= temperature
    peak = logits.amax(1, keepdim=True)
    floor = peak + min_p.log()
    if any(draw.top_k or draw.top_p < 1 for draw in draws):
        floor = torch.maximum(floor, _floor_by_rank(logits, top_k.long(), top_p))
    starts = send(np.array([start or 0 for start in each.noise], np.uint64).view(np.int64))
    noisy = send(np.array([start is not None for start in each.noise]))
    scores = torch.empty_like(logits, dtype=torch.float64)
    _add_noise[triton.cdiv(width, _STRETCH), count](logits, floor, starts, noisy, scores, width, _STRETCH)
    return torch.where(peak[:, 0].isfinite(), scores.argmax(1), FAILED)


def _floor_by_rank(logits: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor) -> torch.Tensor:
    ranked, last = logits.sort(descending=True).values, logits.shape[1] - 1
    floor = ranked.gather(1, torch.where(top_k > 0, top_k - 1, last).clamp(max=last))
    mass = ranked.masked_fill(ranked < floor, -torch.inf).softmax(1).cumsum(1, dtype=torch.float64)
    needed = torch.where(top_p < 1, (mass < top_p).sum(1, keepdim=True), last).clamp(max=last)
    return torch.maximum(floor, ranked.gather(1, needed))


@triton.jit
def _add_noise(
    logits: tensor, floors: tensor, starts: tensor, noisy: tensor, scores: tensor, width: constexpr, stretch: constexpr
) -> None:
    row, token = tl.program_id(1), tl.program_id(0) * stretch + tl.arange(0, stretch)
    bits = (token + 1).to(tl.uint64) * _GOLDEN + tl.load(starts + row).to(tl.uint64, bitcast=True)
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    draw = (((bits ^ bits >> 31) >> 12).to(tl.float64) + 0.5) * 2.0**-52  # so 1 - draw is exact
    logit = tl.load(logits + row * width + token, token < width, 0.0)
    score = logit.to(tl.float64) - tl.where(tl.load(noisy + row), tl.log(-tl.log(1 - draw)), 0.0)
    tl.store(
        scores + row * width + token, tl.where(logit >= tl.load(floors + row), score, float("-inf")), token < width
    )
