"""One line of tokens, and how much of it a back end has read. A job has one, or one a beam."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from modules.backends.contract import Backend, Feed, Logits
from modules.engine.logprobs import PromptScorer


class Lane:
    def __init__(
        self,
        tokens: Sequence[int] | NDArray[np.int64],
        source: tuple[int, ...] = (),
        scorer: PromptScorer | None = None,
    ) -> None:
        self._buffer = np.array(tokens, np.int64)
        self.length = self.prompt_length = len(tokens)
        self.source, self.scorer = source, scorer
        self.read = 0
        self.logits: Logits | None = None
        """For the token that comes next, once everything is read."""
        self._held: tuple[Backend, Any] | None = None

    @property
    def tokens(self) -> NDArray[np.int64]:
        return self._buffer[: self.length]

    @property
    def is_open(self) -> bool:
        return self._held is not None

    @property
    def reusable(self) -> int:
        """How many tokens need no logits, and so may come from a cache."""
        return self.scorer.scored if self.scorer and not self.scorer.is_done else self.length - 1

    def append(self, token: int) -> None:
        if self.length == len(self._buffer):
            self._buffer = np.resize(self._buffer, 2 * self.length)
        self._buffer[self.length] = token
        self.length += 1
        self.logits = None

    def shared_with(self, other: "Lane") -> int:
        """How many tokens both begin with."""
        if self.source != other.source:
            return 0
        length = min(self.length, other.length)
        differing = np.flatnonzero(self._buffer[:length] != other._buffer[:length])
        return int(differing[0]) if len(differing) else length

    def could_lend(self, other: "Lane") -> int:
        """How many tokens the other would not have to read."""
        held, length = self._held, min(self.shared_with(other), self.read, other.reusable)
        return held[0].reach(held[1], length) if held else 0

    def open(self, backend: Backend) -> None:
        self._held, self.read = (backend, backend.open(self.source)), 0

    def borrow(self, other: "Lane", length: int) -> None:
        """Open with another lane's first tokens."""
        assert other._held
        backend, sequence = other._held
        fork = backend.fork(sequence)
        self._held, self.read = (backend, fork), backend.rewind(fork, length)

    def fork(self) -> "Lane":
        twin = Lane(self.tokens, self.source)
        twin.prompt_length = self.prompt_length
        twin.borrow(self, self.read)
        return twin

    def cut(self, length: int) -> None:
        """Keep the first tokens. The last of them is read again, for its logits."""
        self.length, self.logits = length, None
        self.unread(length - 1)

    def unread(self, length: int) -> None:
        if self._held:
            self.read = self._held[0].rewind(self._held[1], min(length, self.read))

    def feed(self, most: int) -> Feed:
        assert self._held
        backend, sequence = self._held
        end = min(self.length, self.read + most)
        if backend.recurrent and self.read < self.prompt_length - 1:  # a regenerate will want to go back to here
            end = min(end, self.prompt_length - 1)
        return Feed(
            sequence,
            self._buffer[self.read : end].tolist(),
            end - self.read if self.reusable < self.length - 1 else int(end == self.length),
        )

    def record(self, feed: Feed, logits: Logits) -> None:
        if self.scorer and not self.scorer.is_done:
            self.scorer.add(self.read, logits)
        self.read += len(feed.tokens)
        self.logits = logits[-1] if self.read == self.length else None

    def close(self) -> None:
        held, self._held, self.read = self._held, None, 0
        if held:
            held[0].free(held[1])
