"""Random numbers that depend only on a seed, which of its `n` replies this is, a position in it, and a token id.

So no other job, and no way of computing the logits, can change which token is drawn.
"""

from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from modules.engine.sampling.candidates import Candidates
from modules.kernels.cpu.compiling import compiled

_U: Final = np.uint64
_F: Final = np.float32
_GOLDEN: Final = _U(0x9E3779B97F4A7C15)
_LEAST_GUMBEL: Final = -3.7  # the lowest noise that 52 random bits can give


def stream_key(seed: int, choice: int) -> int:
    return int(_scramble(_U((_scramble(_U(seed)) + choice) % 2**64)))


def position_key(key: int, position: int) -> int:
    return int(_scramble(_U((key + position) % 2**64)))


def uniform(key: int, position: int, tokens: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return a number strictly between 0 and 1 for each token."""
    draws: NDArray[np.float64] = _uniform(_U(key), position, tokens)
    return draws


def gumbel_max(candidates: Candidates, key: int, position: int) -> int:
    """Sample from the softmax of the logits."""
    tokens, scores = contenders(candidates, key, position)
    return int(tokens[scores.argmax()])


def contenders(candidates: Candidates, key: int, position: int) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return the tokens that could be sampled, and their logits plus Gumbel noise."""
    places, draws = _prefilter(_U(key), position, candidates.ids, candidates.logits, candidates.logits.max())
    return candidates.ids[places], candidates.logits[places] - np.log(-np.log1p(-draws))


@compiled()
def _prefilter(key: Any, position: int, tokens: Any, logits: Any, peak: Any) -> Any:
    """Return the places and uniform draws of the tokens that could win. Noise is below -log(draw), so few can."""
    start, places, count = _scramble(key + _U(position)), np.empty(len(tokens), np.int64), 0
    halvings = np.empty(len(tokens), np.int32)  # a token can only win with a draw below 2 ** -halvings
    for place in range(len(tokens)):
        gap = (peak - logits[place] + _F(_LEAST_GUMBEL)) * _F(1.44)
        halvings[place] = _F(0) if gap < 0 else gap if gap < 63 else _F(63)
    for place in range(len(tokens)):
        if _bits(start, tokens[place]) <= ~_U(0) >> _U(halvings[place]):
            places[count] = place
            count += 1
    return places[:count], _uniform(key, position, tokens[places[:count]])


@compiled()
def _uniform(key: Any, position: int, tokens: Any) -> Any:
    start, draws = _scramble(key + _U(position)), np.empty(len(tokens))
    for place in range(len(tokens)):
        draws[place] = (np.int64(_bits(start, tokens[place]) >> _U(12)) + 0.5) * 2.0**-52
    return draws


@compiled()
def _bits(start: Any, token: int) -> Any:
    return _scramble(_U(token) * _GOLDEN + start)


@compiled()
def _scramble(value: Any) -> Any:
    """SplitMix64's mixing function."""
    value += _GOLDEN
    value = (value ^ value >> _U(30)) * _U(0xBF58476D1CE4E5B9)
    value = (value ^ value >> _U(27)) * _U(0x94D049BB133111EB)
    return value ^ value >> _U(31)
