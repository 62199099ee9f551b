"""A document's tree as rows. The branch that is shown runs straight down, and the others stand beside their forks."""

from collections import defaultdict
from collections.abc import Sequence
from os.path import commonprefix
from typing import Final, NamedTuple

from modules.documents.revisions import Change

_EXCERPT: Final = 90
_AROUND_THE_HEAD: Final = 200  # rows on each side


class Row(NamedTuple):
    message: int
    depth: int
    is_reply: bool
    text: str
    is_fork: bool
    """Whether a side branch begins with it."""
    is_shown: bool
    """Whether it is the head, or comes before it."""


def outline(changes: Sequence[Change], head: int | None) -> list[Row]:
    """A run of typing is one row."""
    children: defaultdict[int | None, list[Change]] = defaultdict(list)
    for change in changes:
        children[change.parent].append(change)
    parents, shown, step = {change.id: change.parent for change in changes}, set(), head
    while step:
        shown.add(step)
        step = parents[step]

    def below(parent: int | None, depth: int) -> list[tuple[Change, int, bool]]:
        """In the order of a stack."""
        main = max(children[parent], key=lambda child: (child.id in shown, child.id), default=None)
        others = [(child, depth + 1, True) for child in reversed(children[parent]) if child is not main]
        return [(main, depth, False), *others] if main else []

    rows, waiting = [], below(None, 0)
    while waiting:
        change, depth, is_fork = waiting.pop()
        text = _excerpt(change, children[change.parent])
        while change.role == "user" and change.id != head and [c.role for c in children[change.id]] == ["user"]:
            [change] = children[change.id]
            text = (text + change.text)[:_EXCERPT]
        rows.append(Row(change.id, depth, change.role == "assistant", text, is_fork, change.id in shown))
        waiting += below(change.id, depth)
    at = next((index for index, row in enumerate(rows) if row.message == head), 0)
    return rows[max(at - _AROUND_THE_HEAD, 0) : at + _AROUND_THE_HEAD]


def _excerpt(change: Change, siblings: Sequence[Change]) -> str:
    """Versions that begin alike are told apart by where they part."""
    others = (each.text for each in siblings if each is not change and each.role == change.role == "assistant")
    shared = max((len(commonprefix([change.text, other])) for other in others), default=0)
    start = change.text.rfind(" ", 0, shared - 4) + 1 if 16 < shared < len(change.text) else 0
    return "…" * bool(start) + change.text[start : start + _EXCERPT]
