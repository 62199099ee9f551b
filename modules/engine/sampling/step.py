"""The inputs of a logits processor."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from modules.core.settings import Settings
from modules.weights.tokenizers.contract import Tokenizer


class SamplingStep(NamedTuple):
    """What a logits processor knows of the token that is being sampled."""

    settings: Settings
    tokenizer: Tokenizer
    tokens: NDArray[np.int64]
    """The prompt and the reply so far."""
    generated: int
    """How many of them are the reply's."""
    noise_key: int
    mirostat_mu: float

    @property
    def recent(self) -> NDArray[np.int64]:
        """The tokens within the penalty range."""
        return self.tokens[-self.settings.repetition_penalty_range :]

    @property
    def recent_reply(self) -> NDArray[np.int64]:
        return self.recent[max(len(self.recent) - self.generated, 0) :]
