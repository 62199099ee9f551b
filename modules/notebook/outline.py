"""A document's tree as rows. The branch that is shown runs straight down, and the others stand beside their forks."""

from collections import defaultdict
from collections.abc import Sequence
from os.path import commonprefix
from typing import Final, NamedTuple

from modules.notebook.revisions import Change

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
    """Return the rows of the tree view. A run of typing is one row."""
    children: defaultdict[int | None, list[Change]] = defaultdict(list)
    for change in changes:
        children[change.parent].append(change)
    parents, shown, step = {change.id: change.parent for change in changes}, set(), head
    while step:
        shown.add(step)
        step = parents[step]

    def below(parent: int | None, depth: int) -> list[tuple[Change, int, bool]]:
        """Return the children, in the order of a stack."""
        main = max(children[parent], key=lambda child: (child.id in shown, child.id), default=None)
        others = [(child, depth + 1, True) for child in reversed(children[parent]) if child is not main]
        return [(main, depth, False), *others] if main else []

    rows, waiting = [], below(None, 0)
    while waiting:
        change, depth, is_fork = waiting.pop()
        text, run = _excerpt(change, children[change.parent]), [change]
        while change.role == "user" and change.id != head and [c.role for c in children[change.id]] == ["user"]:
            [change] = children[change.id]
            run.append(change)
        text = _typed(run) if len(run) > 1 else text
        rows.append(Row(change.id, depth, change.role == "assistant", text, is_fork, change.id in shown))
        waiting += below(change.id, depth)
    at = next((index for index, row in enumerate(rows) if row.message == head), 0)
    return rows[max(at - _AROUND_THE_HEAD, 0) : at + _AROUND_THE_HEAD]


def _typed(run: Sequence[Change]) -> str:
    """Return what a run of edits left of its own typing. An edit elsewhere begins another part."""
    parts, anchor = [""], run[0].start or 0  # where the last part begins in the document
    for change in run:
        start = len(parts[-1]) if change.start is None else change.start - anchor
        if start > len(parts[-1]) or start + change.removed < 0:
            parts.append(change.text)
            anchor += start
        else:
            parts[-1] = parts[-1][: max(start, 0)] + change.text + parts[-1][start + change.removed :]
            anchor += min(start, 0)
    return " … ".join(filter(None, parts))[:_EXCERPT]


def _excerpt(change: Change, siblings: Sequence[Change]) -> str:
    """Return a row's excerpt. Versions that begin alike are shown from where they differ."""
    others = (each.text for each in siblings if each is not change and each.role == change.role == "assistant")
    shared = max((len(commonprefix([change.text, other])) for other in others), default=0)
    start = change.text.rfind(" ", 0, shared - 4) + 1 if 16 < shared < len(change.text) else 0
    return ("…" if start else "") + change.text[start : start + _EXCERPT]
