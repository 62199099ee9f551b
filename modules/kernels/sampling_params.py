"""Sampling parameters for a device that samples, so that its logits need not be copied to the host."""

from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

SAMPLING_FAILED: Final = -1  # the token from logits that are not numbers, or are all banned


class DeviceSamplingParams(NamedTuple):
    """How to sample one row of logits. The fields apply in this order, and choose the token that the host would."""

    repeated_tokens: NDArray[np.int64]
    repetition_penalty: float
    lowered_tokens: NDArray[np.int64]
    """Tokens whose logits lose `lowered_by`. One may be named twice, and an infinite amount bans it."""
    lowered_by: NDArray[np.floating[Any]]
    temperature: float = 1
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    noise_key: int | None = None
    """The key of this position's Gumbel noise. None means greedy."""
