"""Translate the commonest samplers to device sampling parameters, so that a GPU's logits need not reach the host."""

from collections.abc import Sequence
from typing import Any, Final, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from modules.engine.sampling.candidates import Candidates
from modules.engine.sampling.logits_processors import LogitsProcessor
from modules.engine.sampling.noise import position_key
from modules.engine.sampling.step import SamplingStep
from modules.kernels.sampling_params import DeviceSamplingParams

_SUBTRACTING: Final = ("presence_penalty", "frequency_penalty", "dry_multiplier")
_ORDER: Final = ("repetition_penalty", *_SUBTRACTING, "temperature", "top_k", "top_p", "min_p")
_MIN_TEMPERATURE: Final = 1e-3  # below it, dividing may overflow


class _Subtractions:
    """A stand-in for the candidates, which records what processors subtract from them."""

    def __init__(self) -> None:
        self.tokens: list[NDArray[np.int64]] = []
        self.amounts: list[NDArray[Any]] = []

    def subtract(self, tokens: ArrayLike, amounts: ArrayLike) -> None:
        self.tokens.append(np.asarray(tokens, np.int64))
        self.amounts.append(np.full(len(self.tokens[-1]), amounts))


def as_device_params(
    processors: Sequence[LogitsProcessor], step: SamplingStep, banned: ArrayLike
) -> DeviceSamplingParams | None:
    """Return the processors as parameters, or None if a device lacks one of them, or runs them in another order."""
    settings, switches = step.settings, [processor.switch for processor in processors]
    penalises = "repetition_penalty" in switches
    if switches != [name for name in _ORDER if name in switches] or (penalises and settings.logit_bias):
        return None
    if not settings.greedy and settings.temperature < _MIN_TEMPERATURE:
        return None
    lowered = _Subtractions()
    lowered.subtract(banned, np.inf)
    if settings.logit_bias:
        lowered.subtract(list(settings.logit_bias), [-amount for amount in settings.logit_bias.values()])
    for processor in processors:
        if processor.switch in _SUBTRACTING:
            processor.apply(cast(Candidates, lowered), step)
    greedy = DeviceSamplingParams(
        repeated_tokens=np.unique(step.recent) if penalises else step.tokens[:0],
        repetition_penalty=settings.repetition_penalty,
        lowered_tokens=np.concatenate(lowered.tokens),
        lowered_by=np.concatenate(lowered.amounts),
    )
    if settings.greedy:
        return greedy
    return greedy._replace(
        temperature=settings.temperature,
        top_k=settings.top_k,
        top_p=settings.top_p,
        min_p=settings.min_p,
        noise_key=position_key(step.noise_key, step.generated),
    )
