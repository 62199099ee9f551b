"""A sequence of tokens, with its cache in a back end. A job has one, or one for each beam."""

from collections import abc, deque
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from modules.backends.contract import Backend, BatchItem, CachePart, Logits
from modules.engine.logprobs import PromptScorer

_Tokens = abc.Sequence[int] | NDArray[np.int64]


class Branch(NamedTuple):
    """Another guess for the place of a draft token. Nothing is drafted after it."""

    depth: int
    """The index of that draft token."""
    token: int


class _Verified(NamedTuple):
    """A draft token or a branch that a pass has computed."""

    stored_at: int
    logits: Logits


class Sequence:
    """Tokens, and how many of them are computed. It is open while it holds a cache."""

    def __init__(
        self,
        tokens: _Tokens,
        source: tuple[int, ...] = (),
        scorer: PromptScorer | None = None,
        turns: abc.Iterable[int] = (),
    ) -> None:
        self._buffer = np.array(tokens, np.int64)
        self.length = self.prompt_length = len(tokens)
        self.source, self.scorer = source, scorer
        self.snapshots = {*turns, self.length - 1}
        """The lengths that a later prompt is likely to go back to. A regenerate needs the last."""
        self.long_rope = False
        self.computed = 0
        """How many of its tokens are in the cache."""
        self.logits: Logits | int | None = None
        """For the next token, once all are computed. A back end that samples gives the token itself."""
        self.draft_tokens: list[int] = []
        """Tokens that may come next, which the coming pass verifies."""
        self.branches: list[Branch] = []
        self.uncommitted = 0
        """How many speculative tokens the cache holds beyond `computed`, until they are accepted or rolled back."""
        self._verified: deque[dict[int, _Verified]] = deque()  # for each coming position, by token
        self._held: tuple[Backend, Any] | None = None  # the back end, and its cache

    @property
    def tokens(self) -> NDArray[np.int64]:
        return self._buffer[: self.length]

    @property
    def tokens_with_draft(self) -> NDArray[np.int64]:
        """Its tokens and its draft tokens, valid until either changes."""
        return self._write(self.length, self.draft_tokens) if self.draft_tokens else self.tokens

    @property
    def is_open(self) -> bool:
        return self._held is not None

    @property
    def reusable(self) -> int:
        """How many tokens need no logits, and so may come from a cache."""
        return self.scorer.scored if self.scorer and not self.scorer.is_done else self.length - 1

    def append(self, token: int) -> None:
        """Add a token. If the last pass verified it at this place, it is accepted, and its logits are ready."""
        self._write(self.length, (token,))
        self.length += 1
        verified = self._verified.popleft().get(token) if self._verified else None
        self.logits = verified.logits if verified else None
        if not verified or not self._held:
            self._verified.clear()
            return
        if verified.stored_at != self.computed:  # a branch, after which nothing was verified
            self._held[0].keep_branch(self._held[1], verified.stored_at, self.computed)
            self._verified.clear()
        self.computed, self.uncommitted = self.computed + 1, self.uncommitted - 1

    def replace_tokens(self, tokens: NDArray[np.int64]) -> None:
        """Switch to other tokens. The common prefix stays cached, but the last token is always computed again."""
        kept = min(common_length(self.tokens, tokens), len(tokens) - 1)
        self.splice(kept, tokens[kept:])

    def splice(self, start: int, tokens: _Tokens) -> None:
        """Replace its tokens from `start` on."""
        self.length, self.logits = len(self._write(start, tokens)), None
        if start < self.computed:
            self.rewind(start)

    def common_prefix(self, other: "Sequence") -> int:
        """Return how many tokens both begin with."""
        return (
            common_length(self.tokens, other.tokens)
            if (self.source, self.long_rope) == (other.source, other.long_rope)
            else 0
        )

    def cache_hit_for(self, other: "Sequence") -> int:
        """Return how many of the other's tokens this one's cache could supply."""
        return self.rewind_point(min(self.common_prefix(other), other.reusable))

    def rewind_point(self, length: int) -> int:
        """Return the greatest length, up to this one, that its cache can go back to."""
        held = self._held
        return held[0].rewind_point(held[1], min(length, self.computed)) if held else 0

    @property
    def held_bytes(self) -> int:
        return self._held[0].held_bytes(self._held[1], self.length) if self._held else 0

    def choose_rope(self, switch: int) -> None:
        """Follow its length across LongRoPE's switch. That closes it, because every position then turns differently."""
        if switch and self.long_rope != (self.length > switch):
            self.close()
            self.long_rope = not self.long_rope

    def export(self, part: CachePart) -> list[NDArray[Any]]:
        assert self._held
        return self._held[0].export(self._held[1], part)

    def restore(self, backend: Backend, length: int, read: abc.Callable[[CachePart], list[NDArray[Any]]]) -> None:
        """Open with the parts of a cache of its first `length` tokens. If that fails, it stays closed."""
        self.attach(backend, cache := backend.open(), length)
        try:
            backend.restore(cache, length, read)
        except BaseException:
            self.close()
            raise

    def open(self, backend: Backend) -> None:
        """Open with an empty cache."""
        self.attach(backend, backend.open(self.source), 0)

    def attach(self, backend: Backend, cache: object, length: int) -> None:
        """Open with a cache that holds its first `length` tokens."""
        self._held, self.computed = (backend, cache), length

    def open_from(self, other: "Sequence", length: int) -> None:
        """Open with a fork of another sequence's cache, for its first `length` tokens."""
        assert other._held
        backend, cache = other._held
        fork = backend.fork(cache)
        self.attach(backend, fork, backend.rewind(fork, length))

    def fork(self) -> "Sequence":
        twin = Sequence(self.tokens, self.source)
        twin.prompt_length, twin.snapshots, twin.long_rope = self.prompt_length, self.snapshots, self.long_rope
        twin.open_from(self, self.computed)
        return twin

    def truncate(self, length: int) -> None:
        """Keep the first tokens. The last of them is computed again, for its logits."""
        self.length, self.logits = length, None
        self.rewind(length - 1)

    def rewind(self, length: int) -> None:
        """Drop from the cache all after `length` tokens, and keep the tokens themselves."""
        self.uncommitted = 0
        self._verified.clear()
        if self._held:
            self.computed = self._held[0].rewind(self._held[1], min(length, self.computed))

    def roll_back(self) -> None:
        """Drop the uncommitted tokens from the cache."""
        if self.uncommitted:
            self.rewind(self.computed)

    def compact(self) -> None:
        """Keep only the computed tokens, and what the prefix cache needs of their cache."""
        assert self._held
        self.length, self.logits = self.computed, None
        self._held[0].compact(self._held[1])

    def self_draft_item(self, max_tokens: int) -> BatchItem:
        """Return the self-draft's next batch item. Its tokens enter the shared cache as uncommitted."""
        assert self._held
        tokens = self.tokens_with_draft[self.computed + self.uncommitted :][:max_tokens].tolist()
        self.uncommitted += len(tokens)
        return BatchItem(cache=self._held[1], tokens=tokens, logit_rows=1, long_rope=self.long_rope)

    def batch_item(self, max_tokens: int) -> BatchItem:
        """Return its part of the next pass: up to `max_tokens` that are not computed yet, and its draft tokens."""
        assert self._held
        end = min(self.length, self.computed + max_tokens)
        rows = end - self.computed if self.reusable < self.length - 1 else int(end == self.length)
        tokens, guesses = self._buffer[self.computed : end].tolist(), self._guesses()
        return BatchItem(
            cache=self._held[1],
            tokens=tokens + [token for _, token in guesses],
            logit_rows=rows + len(guesses),
            branches=[len(tokens) + branch.depth for branch in self.branches],
            snapshots=[at for at in self.snapshots if self.computed <= at <= end],
            long_rope=self.long_rope,
        )

    def record(self, item: BatchItem, logits: Logits) -> None:
        """Take the result of a pass over `batch_item`."""
        if self.scorer and not self.scorer.is_done:
            self.scorer.add(self.computed, logits)
        guesses = self._guesses()
        self.uncommitted = drafted = len(guesses)
        self.computed += len(item.tokens) - drafted
        self.logits = logits[-1 - drafted] if self.computed == self.length else None
        self._verified = deque({} for _ in self.draft_tokens)
        for index, (depth, token) in enumerate(guesses):
            self._verified[depth].setdefault(token, _Verified(self.computed + index, logits[index - drafted]))
        self.draft_tokens, self.branches = [], []

    def close(self) -> None:
        held, self._held, self.computed = self._held, None, 0
        if held:
            held[0].free(held[1])

    def _guesses(self) -> list[tuple[int, int]]:
        """Return the depth and the token of all that the coming pass verifies."""
        return [*enumerate(self.draft_tokens), *self.branches]

    def _write(self, start: int, tokens: _Tokens) -> NDArray[np.int64]:
        """Write into the buffer, and return it up to the last of these tokens."""
        end = start + len(tokens)
        if end > len(self._buffer):
            self._buffer = np.resize(self._buffer, 2 * end)
        self._buffer[start:end] = tokens
        return self._buffer[:end]


def common_length(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    """Return how many tokens both begin with."""
    length = min(len(first), len(second))
    differing = (first[:length] != second[:length]).nonzero()[0]
    return int(differing[0]) if len(differing) else length
