"""The DRY repetition penalty."""

from typing import Final

import numpy as np

from modules.engine.sampling.candidates import Candidates
from modules.engine.sampling.step import SamplingStep

_LONGEST_REPEAT: Final = 50  # the penalty is overwhelming long before


def dry(candidates: Candidates, step: SamplingStep) -> None:
    """Penalise each token that would extend a repeat of earlier text, more the longer that is."""
    settings, tokens = step.settings, step.recent
    breakers = [breaker.encode() for breaker in settings.dry_sequence_breakers]

    def breaks(token: int) -> bool:
        piece = step.tokenizer.piece(token)
        return any(breaker in piece for breaker in breakers)

    followers = np.arange(1, len(tokens))
    longest: dict[int, int] = {}
    for length in range(1, min(_LONGEST_REPEAT, len(tokens)) + 1):
        if not len(followers) or breaks(int(tokens[-length])):
            break
        followers = followers[followers >= length]
        followers = followers[tokens[followers - length] == tokens[-length]]
        if length >= settings.dry_allowed_length:
            longest |= dict.fromkeys(tokens[followers].tolist(), length)
    longest = {token: length for token, length in longest.items() if not breaks(token)}
    excess = np.array(list(longest.values()), np.float64) - settings.dry_allowed_length
    candidates.subtract(list(longest), np.minimum(settings.dry_multiplier * settings.dry_base**excess, 1e9))
