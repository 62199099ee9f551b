"""Write a long chat in short transactions, so that other writers get their turn. Nobody sees it until it is whole."""

import time
from collections.abc import Iterator, Mapping
from typing import Any, Final

from modules.storage.database.store import Store

_STAGED: Final = "staged"
_BATCH_SECONDS: Final = 0.05
_PAUSE_SECONDS: Final = 0.03  # SQLite has no queue of writers, so one that waits must find the lock free


class StagedChat:
    """A chat that no list shows yet. It counts as deleted, so the purge clears away one that was never published."""

    def __init__(self, store: Store, character: str, options: Mapping[str, Any]) -> None:
        self._store = store
        with store.transaction():
            self.id = store.create(_STAGED, character, options)
            store.set_deleted(self.id, True)

    def publish(self, title: str, pinned: bool, head: int | None, updated: float | None) -> None:
        with self._store.transaction():
            self._store.query("UPDATE conversations SET kind = 'chat', deleted = NULL WHERE id = ?", self.id)
            self._store.set_title(self.id, title)
            self._store.set_pinned(self.id, pinned)
            self._store.set_head(self.id, head, updated)


def run_in_batches(store: Store, steps: Iterator[object]) -> None:
    """Exhaust an iterator that writes to the store, with a commit and a pause every so often."""
    while True:
        with store.transaction():
            deadline = time.monotonic() + _BATCH_SECONDS
            if not any(time.monotonic() > deadline for _ in steps):
                return
        time.sleep(_PAUSE_SECONDS)
