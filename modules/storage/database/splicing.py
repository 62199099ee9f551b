"""Changes in the middle of a tree. None of them loses a message, until a deleted one has waited out its time."""

import json
import time
from typing import Any

from modules.core.messages import Role
from modules.errors import InputError
from modules.storage.database.parts import Content
from modules.storage.database.records import StoredMessage
from modules.storage.database.store import Store


def insert_after(store: Store, chat: int, parent: int, role: Role, speaker: str, content: Content) -> None:
    """Insert a message. Whatever followed the parent now follows the new message."""
    with store.transaction():
        head = store.conversation(chat).head
        added = store.add(chat, parent, role, speaker, content)
        store.query("UPDATE messages SET parent = ? WHERE parent = ? AND id != ?", added, parent, added)
        store.set_head(chat, added if head == parent else head)


def reword(store: Store, chat: int, original: StoredMessage, content: Content, shown: Content | None = None) -> None:
    """Add a version with other words, and under it a copy of all that follows the original."""

    def copy(
        old: StoredMessage, parent: int | None, content: Content, shown: Content | None, details: dict[str, Any]
    ) -> int:
        return store.add(
            chat, parent, old.role, old.speaker, content, shown, details=details, hidden=old.hidden, created=old.created
        )

    with store.transaction():
        head = store.conversation(chat).head
        copies: dict[int | None, int] = {
            original.id: copy(original, original.parent, content, shown, details={"edited": True})
        }
        for message in store.below(chat, original.id):
            contents = message.message.parts, message.displayed.parts
            copies[message.id] = twin = copy(message, copies[message.parent], *contents, details=message.details)
            store.query(
                "INSERT INTO receipts SELECT ?, receipt, tokens FROM receipts WHERE message = ?", twin, message.id
            )
        if head in copies:
            store.set_head(chat, copies[head])
        else:
            store.show_version(chat, copies[original.id])


def delete(store: Store, chat: int, message: StoredMessage) -> None:
    """Delete one message. What followed it now follows the version beside it, or its parent if it has none."""
    with store.transaction():
        versions = _siblings(store, chat, message, same_role=True)
        heir = min(versions, key=lambda each: (each > message.id, abs(each - message.id)), default=message.parent)
        followers = [child for (child,) in store.query("SELECT id FROM messages WHERE parent = ?", message.id)]
        store.query("UPDATE messages SET parent = ? WHERE parent = ?", heir, message.id)
        update = "UPDATE messages SET deleted = ?, followers = ? WHERE id = ?"
        store.query(update, time.time(), json.dumps(followers), message.id)
        if store.conversation(chat).head == message.id:
            store.show_version(chat, heir)


def restore(store: Store, chat: int, message: int) -> None:
    """Undo a deletion.

    Its followers return to it. What the other speaker has said in its place is no version, and follows too.
    """
    with store.transaction():
        select = "SELECT followers FROM messages WHERE id = ? AND conversation = ? AND deleted IS NOT NULL"
        if not (rows := store.query(select, message, chat)):
            raise InputError("That message is not among the deleted ones.")
        store.query("UPDATE messages SET deleted = NULL, followers = NULL WHERE id = ?", message)
        restored = store.message(chat, message)
        homes = [restored.parent, *_siblings(store, chat, restored, same_role=True)]
        select = "SELECT id, parent FROM messages WHERE id IN (SELECT value FROM json_each(?))"
        followers = [child for child, parent in store.query(select, rows[0][0]) if parent in homes]
        later = [each for each in _siblings(store, chat, restored, same_role=False) if each > message]
        move = "UPDATE messages SET parent = ? WHERE id IN (SELECT value FROM json_each(?))"
        store.query(move, message, json.dumps(followers + later))
        reveal(store, chat, message)


def reveal(store: Store, chat: int, message: int) -> int:
    """Show a branch that has the message, and return how many come before it."""
    if message not in (shown := [each.id for each in store.branch(chat)]):
        store.show_version(chat, message)
        shown = [each.id for each in store.branch(chat)]
    return shown.index(message)


def _siblings(store: Store, chat: int, message: StoredMessage, same_role: bool) -> list[int]:
    select = """SELECT id FROM messages
                WHERE conversation = ? AND parent IS ? AND id != ? AND deleted IS NULL AND (role = ?) = ?"""
    return [each for (each,) in store.query(select, chat, message.parent, message.id, message.role, same_role)]
