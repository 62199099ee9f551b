"""The commonest samplers as data, for a back end whose logits are too far away to fetch for every token."""

from collections.abc import Sequence
from typing import Any, Final, cast

import numpy as np
from numpy.typing import ArrayLike

from modules.engine.sampling.candidates import Candidates
from modules.engine.sampling.logits_processors import LogitsProcessor, Step
from modules.engine.sampling.noise import position_key
from modules.kernels.sampling_params import Draw

_SUBTRACTING: Final = ("presence_penalty", "frequency_penalty", "dry_multiplier")
_ORDER: Final = ("repetition_penalty", *_SUBTRACTING, "temperature", "top_k", "top_p", "min_p")
_COLDEST: Final = 1e-3  # below it, dividing may overflow


class _Subtractions:
    """Stands in for the candidates, before samplers that only subtract."""

    def __init__(self) -> None:
        self.tokens: list[Any] = []
        self.amounts: list[Any] = []

    def subtract(self, tokens: ArrayLike, amounts: ArrayLike) -> None:
        self.tokens.append(np.asarray(tokens, np.int64))
        self.amounts.append(np.broadcast_to(amounts, np.shape(tokens)))


def as_draw(stages: Sequence[LogitsProcessor], step: Step, banned: ArrayLike) -> Draw | None:
    """None if the samplers are others, or come in another order."""
    settings, switches = step.settings, [stage.switch for stage in stages]
    penalises = "repetition_penalty" in switches
    if switches != [name for name in _ORDER if name in switches] or (penalises and settings.logit_bias):
        return None
    if not settings.greedy and settings.temperature < _COLDEST:
        return None
    lowered = _Subtractions()
    lowered.subtract(banned, np.inf)
    lowered.subtract(list(settings.logit_bias), [-amount for amount in settings.logit_bias.values()])
    for stage in stages:
        if stage.switch in _SUBTRACTING:
            stage.apply(cast(Candidates, lowered), step)
    repeated = np.unique(step.recent if penalises else step.tokens[:0])
    edits = (repeated, settings.repetition_penalty, np.concatenate(lowered.tokens), np.concatenate(lowered.amounts))
    if settings.greedy:
        return Draw(*edits, temperature=1, top_k=0, top_p=1, min_p=0, noise=None)
    noise = position_key(step.noise_key, step.written)
    return Draw(*edits, settings.temperature, settings.top_k, settings.top_p, settings.min_p, noise)
