"""The candidates for the next token. Samplers drop some, so those that come later have less to do."""

from functools import cache
from typing import Final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from modules.backends.contract import Logits
from modules.engine.logprobs import log_softmax

_LOWEST: Final = np.finfo(np.float32).min


class Candidates:
    """Token ids in ascending order, each with a finite logit.

    Reading `ids` or `logits` first removes the masked tokens, which copies the row. So the common samplers use `row`.
    """

    def __init__(self, row: Logits, row_ids: NDArray[np.int64] | None = None) -> None:
        self.row = row
        """The logits, among which -inf marks a masked token."""
        self.row_ids = row_ids
        """The token at each place of the row, or None while places are token ids."""
        self._is_compact = False

    @property
    def ids(self) -> NDArray[np.int64]:
        self._compact()
        return _every_id(len(self.row)) if self.row_ids is None else self.row_ids

    @property
    def logits(self) -> Logits:
        self._compact()
        return self.row

    @logits.setter
    def logits(self, logits: Logits) -> None:
        self.row = logits

    def __len__(self) -> int:
        return len(self.logits)

    def ids_at(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        return places if self.row_ids is None else self.row_ids[places]

    def likeliest(self) -> int:
        place = self.row.argmax()
        return int(place if self.row_ids is None else self.row_ids[place])

    def probabilities(self) -> Logits:
        weights: Logits = np.exp(self.logits - self.logits.max())
        weights /= weights.sum()
        return weights

    def entropy(self) -> float:
        logprobs = log_softmax(self.logits)
        return max(-float((np.exp(logprobs) * logprobs).sum()), 0.0)

    def keep(self, mask: NDArray[np.bool_]) -> None:
        """Keep the candidates that a mask over `logits` selects, or the likeliest if there are none."""
        self.keep_places(np.flatnonzero(mask))

    def keep_at_least(self, logit: float | np.float32) -> None:
        self.keep_places(self.places_at_least(logit))

    def places_at_least(self, logit: float | np.float32) -> NDArray[np.int64]:
        return (self.row >= max(np.float32(logit), _LOWEST)).nonzero()[0]

    def keep_places(self, places: NDArray[np.int64]) -> None:
        """Keep some unmasked places of the row, or the likeliest if there are none."""
        places = places if len(places) else self.row.argmax(axis=0, keepdims=True)
        self.row, self.row_ids, self._is_compact = self.row[places], self.ids_at(places), True

    def find(self, tokens: ArrayLike) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Return the places in the row of the tokens that it has, and a mask of which tokens those are."""
        wanted = np.asarray(tokens, np.int64)
        places = np.minimum(wanted if self.row_ids is None else self.row_ids.searchsorted(wanted), len(self.row) - 1)
        present = self.ids_at(places) == wanted
        return places[present], present

    def subtract(self, tokens: ArrayLike, amounts: ArrayLike) -> None:
        """Lower the logits of some tokens. Each may be named only once."""
        places, present = self.find(tokens)
        amounts = np.asarray(amounts)
        self.row[places] -= amounts[present] if amounts.ndim else amounts

    def _compact(self) -> None:
        if not self._is_compact and self.row.min() == -np.inf:
            self.keep_at_least(_LOWEST)
        self._is_compact = True


@cache
def _every_id(count: int) -> NDArray[np.int64]:
    return np.arange(count)
