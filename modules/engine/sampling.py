"""Choose the next token, in float32. Each sampler changes logits in place, and sets those that it drops to -inf."""

import secrets
from collections.abc import Sequence
from typing import Final

import numpy as np
from numpy.typing import NDArray

from modules.backends.contract import Logits, Tokenizer
from modules.errors import ModelError
from modules.settings import Settings

_GOLDEN: Final = np.uint64(0x9E3779B97F4A7C15)


class Sampler:
    def __init__(self, settings: Settings, tokenizer: Tokenizer) -> None:
        # A drawn seed is small enough to pass through JavaScript and be typed back in.
        self.seed = secrets.randbits(31) if settings.seed == -1 else settings.seed
        self._settings = settings
        self._ids = tokenizer.ids
        self._textless: NDArray[np.int64] | None = None

    def choose(self, logits: Logits, tokens: Sequence[int], position: int) -> int:
        settings = self._settings
        if self._textless is None:
            self._textless = np.setdiff1d(np.arange(len(logits)), self._ids, assume_unique=True)
        logits[self._textless] = -np.inf
        if not np.isfinite(logits.max()):
            raise ModelError("The model's output is not a number. Its weights are damaged, or overflow their type.")
        if settings.repetition_penalty != 1:
            repetition_penalty(logits, tokens[-settings.repetition_penalty_range :], settings.repetition_penalty)
        if settings.greedy:
            return int(logits.argmax())
        temperature(logits, settings.temperature)
        if settings.top_k:
            top_k(logits, settings.top_k)
        if settings.top_p < 1:
            top_p(logits, settings.top_p)
        if settings.min_p:
            min_p(logits, settings.min_p)
        candidates = np.flatnonzero(logits > -np.inf)
        return int(candidates[(logits[candidates] + gumbel_noise(self.seed, position, candidates)).argmax()])


def repetition_penalty(logits: Logits, seen: Sequence[int], penalty: float) -> None:
    tokens = np.asarray(seen)
    scores = logits[tokens]
    logits[tokens] = np.where(scores < 0, scores * penalty, scores / penalty)


def temperature(logits: Logits, value: float) -> None:
    logits -= logits.max()  # so that a tiny temperature overflows downwards only
    with np.errstate(over="ignore"):
        logits /= max(value, 1e-30)


def top_k(logits: Logits, count: int) -> None:
    if count < len(logits):
        logits[logits < np.partition(logits, -count)[-count]] = -np.inf


def top_p(logits: Logits, mass: float) -> None:
    ranked = np.sort(logits[logits > -np.inf])[::-1]
    running = np.cumsum(np.exp(ranked - ranked[0]), dtype=np.float64)
    logits[logits < ranked[np.searchsorted(running, mass * running[-1])]] = -np.inf


def min_p(logits: Logits, fraction: float) -> None:
    logits[logits < logits.max() + np.log(fraction)] = -np.inf


def gumbel_noise(seed: int, position: int, tokens: NDArray[np.int64]) -> NDArray[np.float64]:
    """Noise that depends on these three alone, so that no other job, and no way of computing logits, can change it."""
    key = _scramble(_scramble(np.array([seed], np.uint64)) + np.uint64(position))
    bits = _scramble(key + tokens.astype(np.uint64) * _GOLDEN)
    return -np.log(-np.log(((bits >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52))


def _scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's mixing function."""
    values = values + _GOLDEN
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
