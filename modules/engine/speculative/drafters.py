"""Where guesses come from: repeats in the text, the model's own rough copy, or a smaller model."""

from collections.abc import Sequence
from typing import Final, Protocol

import numpy as np
from numpy.typing import NDArray

from modules.backends.contract import Backend, Logits
from modules.engine.prefix_cache import PrefixCache
from modules.engine.sequence import Lane

LONGEST_MATCH: Final = 12


def find_repeat(tokens: NDArray[np.int64]) -> tuple[int, int] | None:
    """What followed the latest of the longest earlier matches of the end, and that match's length."""
    followers, length = np.flatnonzero(tokens[:-1] == tokens[-1]) + 1, 1
    while length < min(LONGEST_MATCH, len(tokens)):
        longer = followers[followers > length]
        longer = longer[tokens[longer - length - 1] == tokens[-length - 1]]
        if not len(longer):
            break
        followers, length = longer, length + 1
    return (int(tokens[followers[-1]]), length) if len(followers) else None


class Drafter(Protocol):
    def follow(self, lanes: Sequence[Lane]) -> None:
        """Before each step, with every open lane that may want guesses."""

    def behind(self, lane: Lane) -> int | None:
        """How many tokens it would have to read for the next guess. None if it cannot guess now."""

    def logits(self, lanes: Sequence[Lane]) -> list[Logits | None]:
        """For the token after each lane's guesses."""


class RoughCopy:
    """It attends to what the exact model has cached, so it never reads a prompt."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def follow(self, lanes: Sequence[Lane]) -> None:
        pass

    def behind(self, lane: Lane) -> int | None:
        return 1 + len(lane.guesses) - lane.lent

    def logits(self, lanes: Sequence[Lane]) -> list[Logits | None]:
        return [rows[0] for rows in self._backend.forward([lane.lend() for lane in lanes])]


class Junior:
    """It keeps a shadow of each lane, and reads prompts as the model does."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._prefixes = backend, PrefixCache(backend)
        self._shadows: dict[Lane, Lane] = {}

    def follow(self, lanes: Sequence[Lane]) -> None:
        room, wanted = self._backend.budget, []
        for lane in lanes:
            if (need := self._backend.cache_bytes(lane.length + LONGEST_MATCH)) <= room and self._fits(lane):
                wanted.append(lane)
                room -= need
        for gone in self._shadows.keys() - wanted:
            self._prefixes.keep(self._shadows.pop(gone))
        for lane in wanted:
            if lane not in self._shadows:
                self._prefixes.start(shadow := Lane(lane.tokens, lane.source), list(self._shadows.values()))
                self._shadows[lane] = shadow
        self._prefixes.shrink(room)
        left = self._backend.chunk
        for lane, shadow in self._shadows.items():
            shadow.become(lane.tokens)
            if left and lane.read - shadow.read > LONGEST_MATCH:
                feed = shadow.feed(min(left, lane.read - shadow.read))
                shadow.record(feed, *self._backend.forward([feed]))
                left -= len(feed.tokens)

    def behind(self, lane: Lane) -> int | None:
        """What it has fallen behind by counts as nothing: it has to be read some time."""
        shadow = self._shadows.get(lane)
        return 1 if shadow and lane.read - shadow.read <= LONGEST_MATCH else None

    def logits(self, lanes: Sequence[Lane]) -> list[Logits | None]:
        shadows = [self._shadows[lane] for lane in lanes]
        for lane, shadow in zip(lanes, shadows, strict=True):
            shadow.become(lane.guessed_tokens)
        feeds = [shadow.feed(self._backend.chunk) for shadow in shadows]
        results = self._backend.forward(feeds)
        for shadow, feed, rows in zip(shadows, feeds, results, strict=True):
            shadow.record(feed, rows)
        return [rows[-1] if len(rows) else None for rows in results]

    def _fits(self, lane: Lane) -> bool:
        return not self._backend.context_size or lane.length + LONGEST_MATCH <= self._backend.context_size
