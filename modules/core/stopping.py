"""The one stop matcher. It sees generated text, never token ids and never the prompt."""

import heapq
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from modules.core.limits import LONGEST_STOP
from modules.core.settings import Settings


class Cut(NamedTuple):
    """The result of matching stops.

    Text before `length` is part of the reply for certain. If `stop` is set, the reply ends there.
    """

    length: int
    stop: str | None = None


Judge = Callable[[int, str], bool | None]
"""Whether a stop that matches at a place counts. None if that is not known yet."""


class Stops:
    """A set of stopping strings."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = sorted(set(stops) - {""})
        self._longest = max(map(len, self._stops), default=0)

    def cut(self, text: str, start: int = 0, *, finished: bool = False, counts: Judge = lambda *_: True) -> Cut:
        """Cut at the stop that completes first, the longest on a tie.

        Without one, hold back a tail that could still become a stop, unless the text is finished. For text that only
        grows, pass the last cut's length as `start`, and the cost per call stays the same.
        """
        found = [_matches(text, stop, at) for stop in self._stops if (at := text.find(stop, start)) >= 0]
        for _, at, stop in heapq.merge(*found) if found else ():
            if (verdict := counts(at, stop)) is not False:
                return Cut(at, stop) if verdict else Cut(start)
        if not finished:
            for at in range(max(start, len(text) - self._longest + 1), len(text)):
                if self._could_become_stop(text[at:]):
                    return Cut(at)
        return Cut(len(text))

    def _could_become_stop(self, tail: str) -> bool:
        index = bisect_left(self._stops, tail)
        return index < len(self._stops) and self._stops[index].startswith(tail)


class StopRules:
    """Where a reply's stops count: in its answer, past its minimum length, and from its earlier text on."""

    def __init__(self, settings: Settings, so_far: str, judge: Callable[[str, bool], Judge]) -> None:
        """`judge` takes the reply's text and whether it is finished, and says which matches count in its format."""
        self.stops, self.min_length = Stops(settings.stops), settings.min_length
        self.hides_specials, self.so_far, self._judge = settings.skip_special_tokens, so_far, judge

    def cut(self, text: str, start: int, floor: int, finished: bool) -> Cut:
        """Cut a text that begins with `so_far`, at a stop that ends after `floor`."""
        judge = self._judge(text, finished)
        return self.stops.cut(
            text, start, finished=finished, counts=lambda at, stop: at + len(stop) > floor and judge(at, stop)
        )


class StopMatcher:
    """Releases a growing reply's text once it cannot be part of a stop. A shallow copy is independent of it.

    Stops are matched in the text as the user gets it, and again with the special tokens in it. A stop with a special
    token counts in reasoning and in calls too, because the model has then left its turn.
    """

    def __init__(self, rules: StopRules) -> None:
        self.stop: str | None = None
        self.withheld = ""
        """What was written past the reply's end: the stop, and the rest of its last token."""
        self._rules, self._text = rules, rules.so_far
        self._released = self._certain = self._floor = len(self._text)
        self._tail = self._text[-LONGEST_STOP:]  # the end that could begin a stop, with the special tokens
        self._is_special = (False,) * len(self._tail)
        self._scanned = len(self._text) - len(self._tail)

    @property
    def is_clear(self) -> bool:
        """Whether nothing is held back."""
        return self._released == len(self._text)

    def add(self, text: str, written: int, is_special: bool = False) -> None:
        """Add the text of a token. `written` counts the reply's tokens, with this one."""
        may_stop = written > self._rules.min_length
        if not (is_special and self._rules.hides_specials):
            self._text += text
        if not may_stop:
            self._floor = len(self._text)
        special = self._match_specials(text, is_special, may_stop)
        plain = self._rules.cut(self._text, self._scanned, self._floor, finished=False)
        self._scanned = plain.length
        cut = min(special, plain, key=lambda cut: (cut.stop is None, cut.length))
        self._settle(cut, self._tail if cut is special else self._text[cut.length :])

    def release(self, *, finished: bool = False) -> str:
        """Return the text that has become certain since the last call."""
        if finished and self.stop is None:
            cut = self._rules.cut(self._text, self._scanned, self._floor, finished=True)
            self._settle(cut, self._text[cut.length :])
        text, self._released = self._text[self._released : self._certain], self._certain
        return text

    def _match_specials(self, text: str, is_special: bool, may_stop: bool) -> Cut:
        tail, marks = self._tail + text, self._is_special + (is_special,) * len(text)

        def counts(at: int, stop: str) -> bool:
            return may_stop and at + len(stop) > len(self._tail) and any(marks[at : at + len(stop)])

        cut = self._rules.stops.cut(tail, counts=counts)
        self._tail, self._is_special = tail[cut.length :], marks[cut.length :]
        hidden = sum(self._is_special) if self._rules.hides_specials else 0
        return Cut(len(self._text) - len(self._tail) + hidden, cut.stop)

    def _settle(self, cut: Cut, rest: str) -> None:
        """Take a cut into effect. A stop may have begun in the reply so far, which stays as it is."""
        self.stop, self._certain = cut.stop, max(cut.length, self._released)
        self.withheld = "" if cut.stop is None else rest[self._certain - cut.length :]


def _matches(text: str, stop: str, at: int) -> Iterator[tuple[int, int, str]]:
    """Yield the end, the start and the stop of each match, from the one at `at` on."""
    while at >= 0:
        yield at + len(stop), at, stop
        at = text.find(stop, at + 1)
