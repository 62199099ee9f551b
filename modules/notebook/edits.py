"""What a browser typed. An edit carries the text around it, and so finds its place in a text that has moved on."""

from typing import Final, NamedTuple

CONTEXT: Final = 32  # characters on each side. Fewer stand for the text's start or end
_EDGE: Final = "\ud800"  # a mark that no text contains


class Edit(NamedTuple):
    """A replacement of text, with the text around it. One that removes and adds nothing is a cursor."""

    start: int
    before: str
    removed: str
    after: str
    text: str = ""
    request_id: str = ""
    """Makes it count once, however often it is sent."""


class Place(NamedTuple):
    start: int
    end: int


def find_place(edit: Edit, text: str) -> Place:
    """Find an edit's place.

    Only what the typist saw is ever removed. Where both added text in one place, the edit's comes second.
    """
    marked = f"{_EDGE}{text}{_EDGE}"
    before = _EDGE * (len(edit.before) < CONTEXT) + edit.before
    after = edit.after + _EDGE * (len(edit.after) < CONTEXT)
    surroundings = [(before, after), ("", after), (before, "")]
    if len(edit.removed) >= CONTEXT:
        surroundings.append(("", ""))
    attempts = [(left, edit.removed, right) for left, right in surroundings] + [("", "", after), (before, "", "")]
    for left, removed, right in attempts:
        wanted, expected = left + removed + right, max(edit.start + 1 - len(left), 0)
        found = {marked.find(wanted, expected), marked.rfind(wanted, 0, expected + len(wanted))} - {-1}
        if found:
            start = min(found, key=lambda at: abs(at - expected)) + len(left) - 1
            return Place(start, start + len(removed))
    line_end = f"{text}\n".find("\n", min(edit.start, len(text)))
    return Place(line_end, line_end)
