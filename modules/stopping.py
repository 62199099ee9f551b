"""The one stop matcher. It sees generated text, never token ids and never the prompt."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple


class Cut(NamedTuple):
    """Text before `length` is part of the reply for certain. If `stop` is set, the reply ends there."""

    length: int
    stop: str | None = None


class Stops:
    """A set of stopping strings."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = sorted(set(stops) - {""})
        self._longest = max(map(len, self._stops), default=0)

    def cut(self, text: str, start: int = 0, *, finished: bool = False) -> Cut:
        """Cut at the stop that completes first, the longest on a tie.

        Without one, hold back a tail that could still become a stop, unless the text is finished. For text that only
        grows, pass the last cut's length as `start`, and the cost per call stays the same.
        """
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop, start)) >= 0]
        if found:
            _, at, stop = min(found)
            return Cut(at, stop)
        if not finished:
            for at in range(max(start, len(text) - self._longest + 1), len(text)):
                if self._could_become_stop(text[at:]):
                    return Cut(at)
        return Cut(len(text))

    def _could_become_stop(self, tail: str) -> bool:
        index = bisect_left(self._stops, tail)
        return index < len(self._stops) and self._stops[index].startswith(tail)
