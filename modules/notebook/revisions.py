"""A document's messages as changes. Each one replaces a part of its parent's text."""

from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple

from modules.core.messages import Role
from modules.notebook.passage import Passage, Span
from modules.storage.database import Store

_COLUMNS: Final = "id, parent, role, shown, start, removed"


class Change(NamedTuple):
    id: int
    parent: int | None
    role: Role
    text: str
    start: int | None
    """None for the end."""
    removed: int

    @property
    def span(self) -> Span:
        """Its text as a span, with every line break as LF, as a text box holds it."""
        return Span(self.text.replace("\r\n", "\n").replace("\r", "\n"), self.id * (self.role == "assistant"))

    def start_in(self, before: Passage) -> int:
        return before.length if self.start is None else self.start

    def applied_to(self, before: Passage) -> Passage:
        after = Passage(before.spans)
        after.replace(self.start_in(before), self.removed, self.span)
        return after


class Revisions:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: tuple[int, Sequence[Span]] = 0, ()  # a message that has a child never changes

    def change(self, message: int) -> Change:
        return Change(*self._store.query(f"SELECT {_COLUMNS} FROM messages WHERE id = ?", message)[0])

    def all(self, document: int) -> list[Change]:
        select = f"SELECT {_COLUMNS} FROM messages WHERE conversation = ? ORDER BY id"
        return list(map(Change._make, self._store.query(select, document)))

    def before(self, change: Change) -> Passage:
        known, spans = self._known
        select = f"""
            WITH RECURSIVE path(message) AS (
                VALUES (?) UNION ALL SELECT parent FROM path JOIN messages ON id = message WHERE id != ?)
            SELECT {_COLUMNS} FROM path CROSS JOIN messages ON id = message"""
        path = list(map(Change._make, self._store.query(select, change.parent, known)))
        is_known = bool(path) and path[-1].id == known
        passage = Passage(spans if is_known else ())
        for each in reversed(path[: len(path) - is_known]):
            passage.replace(each.start_in(passage), each.removed, each.span)
        self._known = change.parent or 0, tuple(passage.spans)
        return passage

    def after(self, message: int | None) -> Passage:
        return (change := self.change(message)).applied_to(self.before(change)) if message else Passage()

    def add(
        self,
        document: int,
        parent: int | None,
        role: Role,
        text: str,
        place: tuple[int, int],
        details: Mapping[str, Any],
    ) -> int:
        start, end = place
        with self._store.transaction():
            message = self._store.add(document, parent, role, "", text, details=details)
            self._store.query("UPDATE messages SET start = ?, removed = ? WHERE id = ?", start, end - start, message)
        return message

    def move(self, message: int, parent: int, start: int) -> None:
        self._store.query("UPDATE messages SET parent = ?, start = ? WHERE id = ?", parent, start, message)
