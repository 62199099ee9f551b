"""A filter as one job runs it: it may wait for a trigger or a prefix, and its failures name it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import numpy as np
from numpy.typing import NDArray

from modules.errors import FilterError, TokenloomError, describe
from modules.filters.filter import Filter
from modules.filters.vocabulary import Vocabulary


def trigger_of(text: str | None) -> str:
    """Return a trigger without the whitespace at its end, which tokenizers join to the word that follows."""
    return (text or "").rstrip() or text or ""


class FilterState:
    def __init__(self, filter: Filter, vocabulary: Vocabulary, skip: int = 0, tokens: int | None = None) -> None:
        """Start a filter after `skip` tokens. With `tokens`, it runs for that many, and overrules later filters."""
        filter.vocabulary = vocabulary
        self._filter, self._skip, self._left = filter, skip, tokens
        self._trigger = trigger_of(filter.trigger).encode()
        self._seen = b""  # the start of the trigger, if the reply ends in it
        self.overrules = tokens is not None
        with self._named_errors():
            filter.start()

    @property
    def is_active(self) -> bool:
        return not self._skip and not self._trigger and self._left != 0

    def copy(self) -> Self:
        twin = copy.copy(self)
        with self._named_errors():
            twin._filter = self._filter.copy()
        return twin

    def apply(self, logits: NDArray[np.float32], tokens: NDArray[np.int64]) -> None:
        if self._trigger:  # an end before the trigger would pass for a reply that keeps to the filter
            vocabulary = self._filter.vocabulary
            logits[vocabulary.cached((self._trigger, self._seen), self._overshooting)] = -np.inf
            logits[list(vocabulary.ends)] = -np.inf
        elif self.is_active:
            with self._named_errors():
                if (returned := self._filter.apply(logits, tokens)) is not None:
                    logits[:] = returned
                if not logits.max() < np.inf:
                    raise ValueError("it made logits that are not numbers")

    def accept(self, token: int) -> None:
        if self.is_active:
            self._left = self._left and self._left - 1
            with self._named_errors():
                self._filter.accept(token)
        elif self._trigger:
            text, trigger = self._seen + self._filter.vocabulary.pieces[token], self._trigger
            self._seen = next(trigger[:n] for n in range(len(trigger), -1, -1) if text.endswith(trigger[:n]))
            self._trigger = b"" if trigger in text else trigger
        self._skip = max(self._skip - 1, 0)

    def forced(self) -> list[int]:
        with self._named_errors():
            return [int(token) for token in self._filter.vocabulary.checked(self._filter.forced())]

    def finished(self) -> bool:
        with self._named_errors():
            return self.is_active and self._filter.finished()

    def _overshooting(self) -> NDArray[np.int64]:
        """Return the tokens that finish the trigger and go on with text that the filter would never see."""
        pieces = enumerate(self._filter.vocabulary.pieces)
        after = (token for token, piece in pieces if (self._seen + piece).partition(self._trigger)[2].strip())
        return np.fromiter(after, np.int64)

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except (TokenloomError, KeyboardInterrupt):
            raise
        except BaseException as error:
            raise FilterError(f"The filter {type(self._filter).__name__} failed: {describe(error)}") from error
