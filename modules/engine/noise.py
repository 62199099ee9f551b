"""Random numbers that depend only on a seed, which of its `n` replies this is, a position in it, and a token id.

So no other job, and no way of computing the logits, can change which token is drawn.
"""

from typing import Final

import numpy as np
from numpy.typing import NDArray

from modules.engine.candidates import Candidates

_GOLDEN: Final = np.uint64(0x9E3779B97F4A7C15)
_LEAST_GUMBEL: Final = -3.7  # at the end of what 52 random bits can give


def stream_key(seed: int, choice: int) -> int:
    return int(_scramble(_scramble(np.array([seed], np.uint64)) + np.uint64(choice))[0])


def uniform(key: int, position: int, tokens: NDArray[np.int64]) -> NDArray[np.float64]:
    """Strictly between 0 and 1."""
    start = _scramble(np.array([key], np.uint64) + np.uint64(position))
    bits = _scramble(tokens.view(np.uint64) * _GOLDEN + start)
    bits >>= np.uint64(12)
    return (bits.view(np.int64) + 0.5) * 2.0**-52


def gumbel_max(candidates: Candidates, key: int, position: int) -> int:
    """A draw from the softmax of the logits."""
    tokens, scores = contenders(candidates, key, position)
    return int(tokens[scores.argmax()])


def contenders(candidates: Candidates, key: int, position: int) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """The tokens that could win a draw, and their logits with the noise."""
    logits, draws = candidates.logits, uniform(key, position, candidates.ids)
    # A token's noise is below -log(draw), which rules out nearly all before any logarithm is taken.
    hopeful = np.flatnonzero(draws <= np.exp(logits - logits.max() - np.float32(_LEAST_GUMBEL)))
    return candidates.ids[hopeful], logits[hopeful] - np.log(-np.log1p(-draws[hopeful]))


def _scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's mixing function, in place."""
    values += _GOLDEN
    values ^= values >> np.uint64(30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values
