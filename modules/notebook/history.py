"""A document's undo and redo stacks. Each entry is a head that the document had."""

from modules.storage.database import Store


class History:
    """The undo and redo stacks. Call its methods inside a transaction."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def note(self, document: int, head: int | None) -> None:
        """Record the head that an action is leaving, for the next Undo to bring back."""
        self._store.query("DELETE FROM steps WHERE conversation = ? AND is_redo", document)
        self._push(document, head, is_redo=False)

    def step(self, document: int, is_redo: bool) -> None:
        """Undo or redo. Past the end of its stack, it follows the tree: to the parent, or to the newest child."""
        head = self._store.conversation(document).head
        for target in self._targets(document, head, is_redo)[:1]:
            newest = "SELECT max(id) FROM steps WHERE conversation = ? AND is_redo = ?"
            self._store.query(f"DELETE FROM steps WHERE id = ({newest})", document, is_redo)
            self._push(document, head, not is_redo)
            self._store.set_head(document, target)

    def can_step(self, document: int, head: int | None, is_redo: bool) -> bool:
        return bool(self._targets(document, head, is_redo))

    def _targets(self, document: int, head: int | None, is_redo: bool) -> list[int | None]:
        select = "SELECT head FROM steps WHERE conversation = ? AND is_redo = ? ORDER BY id DESC LIMIT 1"
        if stacked := self._store.query(select, document, is_redo):
            return [stacked[0][0]]
        if is_redo:
            return [*self._store.children(document, head)[-1:]]
        return [parent for (parent,) in self._store.query("SELECT parent FROM messages WHERE id = ?", head)]

    def _push(self, document: int, head: int | None, is_redo: bool) -> None:
        self._store.query("INSERT INTO steps (conversation, head, is_redo) VALUES (?, ?, ?)", document, head, is_redo)
