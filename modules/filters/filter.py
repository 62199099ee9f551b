"""The public protocol of a filter."""

import copy
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from modules.filters.vocabulary import Vocabulary


class Filter:
    """Override what you need. A filter has state, so each job needs a new one. The engine's thread calls it."""

    trigger: str | None = None
    """If set, the filter begins once the reply has this text in it, such as `</think>`."""
    vocabulary: Vocabulary

    def start(self) -> None:
        """Called in the caller's thread, once `vocabulary` is set and before anything streams."""

    def allowed(self) -> Iterable[int] | NDArray[np.bool_] | None:
        """The ids that may come next, a mask over all ids, or None for any. `vocabulary.ends` end the reply."""
        return None

    def apply(self, logits: NDArray[np.float32], tokens: NDArray[np.int64]) -> None:
        """Change the logits in place. `tokens` is the prompt and the reply so far. This masks all but `allowed`."""
        if (allowed := self.allowed()) is None:
            return
        mask = np.zeros(len(logits), np.bool_)
        if isinstance(allowed, np.ndarray) and allowed.dtype == np.bool_:
            mask[: len(allowed)] = allowed[: len(logits)]
        else:
            ids = np.fromiter(allowed, np.int64)
            mask[ids[ids < len(logits)]] = True
        logits[~mask] = -np.inf

    def accept(self, token: int) -> None:
        """The token is now part of the reply."""

    def forced(self) -> Sequence[int]:
        """Tokens that are certain to come next. The model reads them in one pass."""
        return ()

    def finished(self) -> bool:
        """Whether the reply is complete, and ends here."""
        return False

    def copy(self) -> Self:
        """For beams, and for taking back a banned phrase."""
        return copy.deepcopy(self)
