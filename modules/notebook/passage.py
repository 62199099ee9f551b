"""A text that knows which reply each of its parts came from."""

from collections.abc import Iterable
from typing import Final, NamedTuple

_LONGEST_JOINED: Final = 4096  # so that a keystroke never copies a whole book


class Span(NamedTuple):
    text: str
    reply: int = 0
    """The message that a model wrote it as. 0 if it was typed."""
    offset: int = 0
    """Where it begins in that message."""


class Passage:
    def __init__(self, spans: Iterable[Span] = ()) -> None:
        self.spans = list(spans)
        self.length = sum(len(span.text) for span in self.spans)

    @property
    def text(self) -> str:
        return "".join(span.text for span in self.spans)

    @property
    def typed_length(self) -> int:
        return sum(len(span.text) for span in self.spans if not span.reply)

    def part(self, start: int, end: int) -> list[Span]:
        twin = Passage(self.spans)
        return twin.spans[twin._split(start) : twin._split(end)]

    def replace(self, start: int, removed: int, span: Span) -> None:
        first, last = self._split(start), self._split(start + removed)
        self.length += len(span.text) - sum(len(each.text) for each in self.spans[first:last])
        before = self.spans[first - 1] if first else None
        if before and not before.reply and not span.reply and len(before.text) < _LONGEST_JOINED:
            first, span = first - 1, Span(before.text + span.text)
        self.spans[first:last] = [span] if span.text else []

    def between_typed(self, start: int, end: int) -> list[tuple[int, int]]:
        """Split a part of the text at its typed spans, and return the start and end of each stretch around them."""
        stretches, position = [(start, start)], start
        for span in self.part(start, end):
            position += len(span.text)
            stretches.append((stretches.pop()[0] if span.reply else position, position))
        return stretches

    def places(self, reply: int) -> list[tuple[int, Span]]:
        """Return what is left of a reply, each part with its start."""
        found, position = [], 0
        for span in self.spans:
            if span.reply == reply:
                found.append((position, span))
            position += len(span.text)
        return found

    def _split(self, position: int) -> int:
        """Split the spans at a place, and return the index of the one that begins there. It searches from the end."""
        index, edge = len(self.spans), self.length
        while index and edge > position:
            index -= 1
            edge -= len(self.spans[index].text)
        if edge < position and index < len(self.spans):
            (text, reply, offset), cut = self.spans[index], position - edge
            self.spans[index : index + 1] = Span(text[:cut], reply, offset), Span(text[cut:], reply, offset + cut)
            return index + 1
        return index
