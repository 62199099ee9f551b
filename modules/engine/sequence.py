"""One line of tokens, and how much of it a back end has read. A job has one, or one a beam."""

from collections import deque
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
        self.logits: Logits | int | None = None
        """For the token that comes next, once everything is read. A back end that draws gives that token."""
        self.guesses: list[int] = []
        """Tokens that may come next. The coming pass reads them too."""
        self.lent = 0
        """How many tokens the sequence holds beyond `read`, until they are taken back."""
        self._ahead: deque[tuple[int, Logits]] = deque()  # guesses that were read, and the logits after each
        self._held: tuple[Backend, Any] | None = None

    @property
    def tokens(self) -> NDArray[np.int64]:
        return self._buffer[: self.length]

    @property
    def guessed_tokens(self) -> NDArray[np.int64]:
        return np.append(self.tokens, self.guesses) if self.guesses else self.tokens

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
        if self._ahead and self._ahead[0][0] == token:
            self.logits = self._ahead.popleft()[1]
            self.read, self.lent = self.read + 1, self.lent - 1
        else:
            self._ahead.clear()

    def become(self, tokens: NDArray[np.int64]) -> None:
        """Keep what was read of these tokens, except the last."""
        kept = min(_common_length(self.tokens, tokens), len(tokens) - 1)
        self._buffer, self.length, self.logits = tokens.copy(), len(tokens), None
        if kept < self.read:
            self.unread(kept)

    def shared_with(self, other: "Lane") -> int:
        """How many tokens both begin with."""
        return _common_length(self.tokens, other.tokens) if self.source == other.source else 0

    def could_lend(self, other: "Lane") -> int:
        """How many tokens the other would not have to read."""
        return self.reach(min(self.shared_with(other), other.reusable))

    def reach(self, length: int) -> int:
        held = self._held
        return held[0].reach(held[1], min(length, self.read)) if held else 0

    def export(self, length: int) -> bytes:
        assert self._held
        return self._held[0].export(self._held[1], length)

    def open(self, backend: Backend) -> None:
        self.resume(backend, backend.open(self.source), 0)

    def resume(self, backend: Backend, sequence: Any, length: int) -> None:
        self._held, self.read = (backend, sequence), length

    def borrow(self, other: "Lane", length: int) -> None:
        """Open with another lane's first tokens."""
        assert other._held
        backend, sequence = other._held
        fork = backend.fork(sequence)
        self.resume(backend, fork, backend.rewind(fork, length))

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
        self.lent = 0
        self._ahead.clear()
        if self._held:
            self.read = self._held[0].rewind(self._held[1], min(length, self.read))

    def lend(self) -> Feed:
        """For a rough copy of the model: what it has not read of the last token and the guesses."""
        assert self._held
        tokens = self.guessed_tokens[self.read + self.lent :].tolist()
        self.lent += len(tokens)
        return Feed(self._held[1], tokens, 1)

    def take_back(self) -> None:
        if self.lent:
            self.unread(self.read)

    def rest(self) -> None:
        assert self._held
        self.length, self.logits = self.read, None
        self._held[0].rest(self._held[1])

    def feed(self, most: int) -> Feed:
        assert self._held
        backend, sequence = self._held
        end = min(self.length, self.read + most)
        if backend.recurrent and self.read < self.prompt_length - 1:  # a regenerate will want to go back to here
            end = min(end, self.prompt_length - 1)
        wanted = end - self.read if self.reusable < self.length - 1 else int(end == self.length)
        return Feed(sequence, self._buffer[self.read : end].tolist() + self.guesses, wanted + len(self.guesses))

    def record(self, feed: Feed, logits: Logits) -> None:
        if self.scorer and not self.scorer.is_done:
            self.scorer.add(self.read, logits)
        self.lent = len(self.guesses)
        self.read += len(feed.tokens) - self.lent
        self.logits = logits[-1 - self.lent] if self.read == self.length else None
        self._ahead, self.guesses = deque(zip(self.guesses, logits[len(logits) - self.lent :], strict=True)), []

    def close(self) -> None:
        held, self._held, self.read = self._held, None, 0
        if held:
            held[0].free(held[1])


def _common_length(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length
