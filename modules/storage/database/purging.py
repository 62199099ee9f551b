"""Find and delete the rows that have been under Deleted for long enough."""

import time
from typing import Final, NamedTuple

from modules.storage.database.records import StoredMessage, columns
from modules.storage.database.store import Store

KEPT_DAYS: Final = 30
RESTORED_AT: Final = "restored_at"
"""The preference that holds when the database came out of a backup."""

_EXPIRED_CHATS: Final = "SELECT id FROM conversations WHERE deleted < ?1"


class Expired(NamedTuple):
    """A deleted message whose time is up, in a chat that stays."""

    message: StoredMessage
    deleted: float
    descendants: set[int]
    """The messages that followed it on any branch when it was deleted."""


def cutoff(store: Store) -> float:
    """Return the time before which deletions are due. A restore starts the wait anew, or it would be undone at once."""
    limit = time.time() - KEPT_DAYS * 24 * 3600
    return limit if store.preference(RESTORED_AT, 0) < limit else 0


def expired_messages(store: Store, cutoff: float) -> dict[int, list[Expired]]:
    """Return the deleted messages that are due, by chat."""
    select = f"""SELECT conversation, deleted, {columns(StoredMessage, "messages")} FROM messages
                 WHERE deleted < ?1 AND conversation NOT IN ({_EXPIRED_CHATS})"""
    found: dict[int, list[Expired]] = {}
    for chat, deleted, *row in store.query(select, cutoff):
        message = StoredMessage(*row)
        found.setdefault(chat, []).append(Expired(message, deleted, _descendants(store, message.id, deleted)))
    return found


def has_expired_text(store: Store, cutoff: float) -> bool:
    """Whether more is due than the greetings of chats that were never begun."""
    select = f"""SELECT 1 FROM messages WHERE deleted < ?1 UNION ALL SELECT 1 FROM messages
                 WHERE conversation IN ({_EXPIRED_CHATS}) AND json_extract(details, '$.greeting') IS NULL LIMIT 1"""
    return bool(store.query(select, cutoff))


def delete_expired(store: Store, cutoff: float) -> bool:
    """Delete what is due, and return whether there was any. A card's copy goes with its last chat."""
    unused_cards = """SELECT 'card.' || character FROM conversations
                      GROUP BY character HAVING count(*) = sum(deleted IS NOT NULL AND deleted < ?1)"""
    with store.transaction():
        before = store.query("SELECT total_changes()")
        store.query(f"DELETE FROM preferences WHERE name IN ({unused_cards})", cutoff)
        store.query(f"DELETE FROM messages WHERE deleted < ?1 OR conversation IN ({_EXPIRED_CHATS})", cutoff)
        store.query("DELETE FROM conversations WHERE deleted < ?1", cutoff)
        return store.query("SELECT total_changes()") != before


def _descendants(store: Store, message: int, deleted: float) -> set[int]:
    """Return all that followed a message. A deleted message lists the children that it had in `followers`."""
    select = """
        WITH RECURSIVE below(message) AS (
            VALUES (?)
            UNION SELECT id FROM below JOIN messages ON parent = message
            UNION SELECT value FROM below JOIN messages ON messages.id = message JOIN json_each(followers))
        SELECT message FROM below CROSS JOIN messages ON id = message WHERE created <= ?"""
    return {descendant for (descendant,) in store.query(select, message, deleted)}
