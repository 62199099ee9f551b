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
    tokens, scores = contenders(candidates, key, position, margin=1)
    return int(tokens[scores.argmax()])


def contenders(
    candidates: Candidates, key: int, position: int, margin: float
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return the tokens that could come within `margin` of being sampled, and their logits plus Gumbel noise."""
    row = candidates.row
    places = _prefilter(_U(key), position, candidates.row_ids, row, row.argmax(), float(margin)).nonzero()[0]
    tokens = candidates.ids_at(places)
    return tokens, row[places] - np.log(-np.log1p(-uniform(key, position, tokens)))


@compiled()
def _prefilter(key: Any, position: int, tokens: Any, logits: Any, best: int, margin: float) -> Any:
    """Mark the tokens whose score could come near the likeliest token's. Noise is below -log(draw), so few can."""
    start, marks, peak = _scramble(key + _U(position)), np.empty(len(logits), np.bool_), logits[best]
    draw = _fraction(_bits(start, best if tokens is None else tokens[best]))
    lead = _F(-np.log(-np.log1p(-draw)) - margin)
    for place in range(len(logits)):
        gap = (peak - logits[place] + lead) * _F(1.44)  # the token needs a draw below 2 ** -gap
        gap = gap if gap < _F(31) else _F(31)
        halvings = np.int32(gap if gap > _F(0) else _F(0))
        high_bits = np.uint32(_bits(start, place if tokens is None else tokens[place]) >> _U(33))
        marks[place] = high_bits <= np.uint32(np.uint32(0x7FFFFFFF) >> np.uint32(halvings & 31))
    return marks


@compiled()
def _uniform(key: Any, position: int, tokens: Any) -> Any:
    start, draws = _scramble(key + _U(position)), np.empty(len(tokens))
    for place in range(len(tokens)):
        draws[place] = _fraction(_bits(start, tokens[place]))
    return draws


@compiled()
def _fraction(bits: Any) -> Any:
    return (np.int64(bits >> _U(12)) + 0.5) * 2.0**-52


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
