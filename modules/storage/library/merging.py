"""Merge an editor's changes into a file that was saved elsewhere, as in another tab, since the editor opened it."""

from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from modules.errors import InputError
from modules.storage.library.lorebooks import EDITABLE, Entry, typed_fields

Fields = Mapping[str, Any]


class ConflictError(InputError):
    """Saving would undo what was done elsewhere. The message asks the user whether to go on."""


def merged_changes(changes: Fields, seen: Fields, now: Fields, insist: bool) -> Fields:
    """Rebase the changes to the form `seen`, as changes to the form `now`. With `insist`, a conflict is no error."""
    for name in (changes.keys() & seen.keys()) - {"entries"}:
        if now.get(name) not in (seen[name], changes[name]) and not insist:
            raise ConflictError("A field that you changed was also changed elsewhere. Replace that text with yours?")
    if "entries" not in changes.keys() & seen.keys():
        return changes
    return {**changes, "entries": _merged_entries(changes["entries"], seen["entries"], now["entries"], insist)}


def _merged_entries(
    edits: Sequence[Fields], seen: Sequence[Fields], now: Sequence[Fields], insist: bool
) -> list[Fields]:
    """Rebase the edits of lore entries.

    Entries are matched by what they hold, because a removal moves every later index.
    """
    unmatched = defaultdict[Hashable, deque[int]](deque)
    for index, entry in enumerate(now):
        unmatched[_identity(entry)].append(index)
    moved = {old: found.popleft() for old, entry in enumerate(seen) if (found := unmatched[_identity(entry)])}
    theirs = [index for indexes in unmatched.values() for index in indexes]
    kept: dict[int, Fields] = {index: {"index": index} for index in theirs}
    added: list[Fields] = []
    for edit in edits:
        old = edit.get("index")
        if old in moved:
            kept[moved[old]] = {**edit, "index": moved[old]}
        elif old is None or typed_fields(edit):
            mine = typed_fields(edit if old is None else {**seen[old], **edit})
            if any(
                mine.items() <= now[index].items() for index in theirs
            ):  # it is this same save, sent again after a lost answer
                continue
            if old is not None and not insist:
                raise ConflictError(
                    f"The entry “{Entry.model_validate(mine).label}” was changed or removed elsewhere. "
                    "Add yours as another entry?"
                )
            added.append(mine)
    return [*(kept[index] for index in sorted(kept)), *added]


def _identity(entry: Fields) -> Hashable:
    return tuple(tuple(value) if isinstance(value := entry.get(name), list) else value for name in EDITABLE)
