"""Delete for good what has been under Deleted for long enough."""

import time
from typing import Final

from modules.store.store import Store

KEPT_DAYS: Final = 30


def purge(store: Store) -> None:
    """Remove for good what was deleted long ago."""
    limit = time.time() - KEPT_DAYS * 24 * 3600
    with store.transaction():
        store.query("DELETE FROM messages WHERE deleted < ?", limit)
        store.query(
            "DELETE FROM messages WHERE conversation IN (SELECT id FROM conversations WHERE deleted < ?)", limit
        )
        store.query("DELETE FROM conversations WHERE deleted < ?", limit)
