"""The candidates for the next token. Samplers drop some, so those that come later have less to do."""

from functools import cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from modules.backends.contract import Logits
from modules.engine.logprobs import log_softmax


class Candidates:
    """Token ids in ascending order, each with a finite logit."""

    def __init__(self, logits: Logits) -> None:
        self._complete = bool(logits.min() > -np.inf)
        self.ids = _every_id(len(logits)) if self._complete else np.flatnonzero(logits > -np.inf)
        self.logits = logits if self._complete else logits[self.ids]

    def __len__(self) -> int:
        return len(self.ids)

    def probabilities(self) -> Logits:
        weights: Logits = np.exp(self.logits - self.logits.max())
        weights /= weights.sum()
        return weights

    def entropy(self) -> float:
        logprobs = log_softmax(self.logits)
        return max(-float((np.exp(logprobs) * logprobs).sum()), 0.0)

    def keep(self, mask: NDArray[np.bool_]) -> None:
        """Keep the masked candidates, or the likeliest if there are none."""
        places = np.flatnonzero(mask) if mask.any() else [self.logits.argmax()]
        self.ids, self.logits, self._complete = self.ids[places], self.logits[places], False

    def find(self, tokens: ArrayLike) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Return the indices of the tokens that are candidates, and a mask of which tokens those are."""
        wanted = np.asarray(tokens, np.int64)
        places = (wanted if self._complete else np.searchsorted(self.ids, wanted)).clip(max=len(self) - 1)
        present = self.ids[places] == wanted
        return places[present], present

    def subtract(self, tokens: ArrayLike, amounts: ArrayLike) -> None:
        """Lower the logits of some tokens. Each may be named only once."""
        places, present = self.find(tokens)
        self.logits[places] -= np.broadcast_to(amounts, present.shape)[present]


@cache
def _every_id(count: int) -> NDArray[np.int64]:
    return np.arange(count)
