"""Split a reply, as it streams, into reasoning, the answer and tool calls."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from modules.chat.tools import Call, Tools, read_calls
from modules.messages import END_THINK, THINK
from modules.stopping import Stops


class Parts(NamedTuple):
    """What became certain. Calls come at the end."""

    reasoning: str
    answer: str
    calls: Sequence[Call] = ()


class Splitter:
    def __init__(self, is_thinking: bool, marker: str, tools: Tools, keep_leading_space: bool = False) -> None:
        self._state: Literal["start", "thinking", "answer", "calls"] = "start"
        self._marker, self._begins_thinking = marker, is_thinking
        self._tools, self._markers = tools, Stops([marker] if tools else [])
        self._held = ""
        self._is_fresh = not keep_leading_space  # whitespace before the reasoning or the answer is dropped

    def add(self, text: str, finished: bool) -> Parts:
        self._held += text
        if self._state == "start":
            self._look_for_thinking(finished)
        reasoning = answer = ""
        if self._state == "thinking":
            reasoning, stop = self._take_until(Stops([END_THINK]), finished, hold_space=True)
            if stop:
                self._state, self._held, self._is_fresh = "answer", self._held.partition(stop)[2], True
        if self._state == "answer":
            answer, stop = self._take_until(self._markers, finished, hold_space=bool(self._tools))
            self._state = "calls" if stop else "answer"
        if not finished:
            return Parts(reasoning, answer)
        calls = read_calls(self._held, self._tools) if self._state == "calls" else []
        # What only looked like a call is part of the answer.
        return Parts(reasoning, answer + self._before(calls) * (self._state != "thinking"), calls)

    def _before(self, calls: Sequence[Call]) -> str:
        """The held text up to the marker that really begins the calls."""
        start = 0
        while calls and (later := self._held.find(self._marker, start + 1)) > 0:
            if read_calls(self._held[later:], self._tools) != calls:
                break
            start = later
        return self._held[:start].rstrip() if calls else self._held

    def _look_for_thinking(self, finished: bool) -> None:
        start = self._held.lstrip()
        if start.startswith(THINK):
            self._state, self._held = "thinking", start.removeprefix(THINK)
            self._is_fresh = self._is_fresh or not self._begins_thinking
        elif finished or not THINK.startswith(start):
            self._state = "thinking" if self._begins_thinking else "answer"

    def _take_until(self, stops: Stops, finished: bool, hold_space: bool) -> tuple[str, str | None]:
        if self._is_fresh:
            self._held = self._held.lstrip()
        cut = stops.cut(self._held, finished=finished)
        taken = self._held[: cut.length].rstrip() if hold_space else self._held[: cut.length]
        self._held, self._is_fresh = self._held[len(taken) :], self._is_fresh and not taken
        return taken, cut.stop


def split_thinking(text: str, finished: bool = True) -> tuple[str, str]:
    """The reasoning and the answer of a stored reply."""
    if not text.lstrip().startswith(THINK):
        return "", "" if not finished and THINK.startswith(text.lstrip()) else text
    return Splitter(False, "", []).add(text, finished)[:2]
