"""A filter as one job runs it: it may wait for its turn, and its failures name it."""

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
    """Without the whitespace at its end, which tokenizers join to the word that follows."""
    return (text or "").rstrip() or text or ""


class FilterState:
    def __init__(self, filter: Filter, vocabulary: Vocabulary, skip: int = 0, tokens: int | None = None) -> None:
        """It ignores the first `skip` tokens. One for a number of `tokens` overrules later filters meanwhile."""
        filter.vocabulary = vocabulary
        self._filter, self._skip, self._left = filter, skip, tokens
        self._trigger = trigger_of(filter.trigger).encode()
        self._seen = b""  # the start of the trigger, if the reply ends in it
        self.overrules = tokens is not None
        with self._blame():
            filter.start()

    @property
    def is_open(self) -> bool:
        return not self._skip and not self._trigger and self._left != 0

    def copy(self) -> Self:
        twin = copy.copy(self)
        with self._blame():
            twin._filter = self._filter.copy()
        return twin

    def apply(self, logits: NDArray[np.float32], tokens: NDArray[np.int64]) -> None:
        if self._trigger:  # an end before the trigger would pass for a reply that keeps to the filter
            vocabulary = self._filter.vocabulary
            logits[vocabulary.cached((self._trigger, self._seen), self._overshooting)] = -np.inf
            logits[list(vocabulary.ends)] = -np.inf
        elif self.is_open:
            with self._blame():
                if (returned := self._filter.apply(logits, tokens)) is not None:
                    logits[:] = returned
                if not logits.max() < np.inf:
                    raise ValueError("it made logits that are not numbers")

    def accept(self, token: int) -> None:
        if self.is_open:
            self._left = self._left and self._left - 1
            with self._blame():
                self._filter.accept(token)
        elif self._trigger:
            text, trigger = self._seen + self._filter.vocabulary.pieces[token], self._trigger
            self._seen = next(trigger[:n] for n in range(len(trigger), -1, -1) if text.endswith(trigger[:n]))
            self._trigger = b"" if trigger in text else trigger
        self._skip = max(self._skip - 1, 0)

    def forced(self) -> list[int]:
        with self._blame():
            return [int(token) for token in self._filter.vocabulary.checked(self._filter.forced())]

    def finished(self) -> bool:
        with self._blame():
            return self.is_open and self._filter.finished()

    def _overshooting(self) -> NDArray[np.int64]:
        """Tokens that finish the trigger and go on with text that the filter would never see."""
        pieces = enumerate(self._filter.vocabulary.pieces)
        after = (token for token, piece in pieces if (self._seen + piece).partition(self._trigger)[2].strip())
        return np.fromiter(after, np.int64)

    @contextmanager
    def _blame(self) -> Iterator[None]:
        try:
            yield
        except (TokenloomError, KeyboardInterrupt):
            raise
        except BaseException as error:
            raise FilterError(f"The filter {type(self._filter).__name__} failed: {describe(error)}") from error
