"""Conversations, and reading and growing their trees of messages."""

import json
import time
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Final

from modules.core.messages import Role
from modules.errors import InputError
from modules.storage.database.connection import Database
from modules.storage.database.parts import Content, to_columns
from modules.storage.database.records import Conversation, StoredMessage, columns

_MESSAGE: Final = columns(StoredMessage, "messages")
_CONVERSATION: Final = columns(Conversation, "conversations")


class Store(Database):
    def create(self, kind: str, character: str = "", options: Mapping[str, Any] | None = None) -> int:
        insert = "INSERT INTO conversations (kind, character, options, updated) VALUES (?, ?, ?, ?)"
        return self.insert(insert, kind, character, json.dumps(options or {}), time.time())

    def conversation(self, conversation: int) -> Conversation:
        for row in self.query(f"SELECT {_CONVERSATION} FROM conversations WHERE id = ?", conversation):
            return Conversation(*row)
        raise InputError("That chat or document is not in the database. Reload the page.")

    @cached_property
    def folder_id(self) -> str:
        return str(self.preference("folder"))

    def character_names(self) -> dict[str, str]:
        """Return what each character is called, by the name of its file, which is what chats refer to."""
        return dict(self.preference("character_names", {}))

    def name_character(self, character: str, name: str) -> None:
        self.prefer("character_names", self.character_names() | {character: name})

    def has(self, conversation: int | None) -> bool:
        return bool(self.query("SELECT 1 FROM conversations WHERE id = ?", conversation))

    def conversations(self, kind: str, deleted: bool = False, most: int = -1) -> list[Conversation]:
        """List the conversations: the pinned first, and then the most recently changed."""
        select = f"""SELECT {_CONVERSATION} FROM conversations
                     WHERE kind = ? AND (deleted IS NOT NULL) = ? AND NOT discarded
                     ORDER BY deleted DESC, pinned DESC, updated DESC, id DESC LIMIT ?"""
        return [Conversation(*row) for row in self.query(select, kind, deleted, most)]

    def set_title(self, conversation: int, title: str, follows_text: bool = False) -> None:
        update = "UPDATE conversations SET title = ?, follows_text = ? WHERE id = ?"
        self.query(update, title, follows_text, conversation)

    def set_pinned(self, conversation: int, pinned: bool) -> None:
        self.query("UPDATE conversations SET pinned = ? WHERE id = ?", pinned, conversation)

    def set_options(self, conversation: int, options: Mapping[str, Any]) -> None:
        """Set the options. This also brings back a chat that was deleted, as when another tab goes on with it."""
        update = "UPDATE conversations SET options = ?, deleted = NULL, discarded = 0 WHERE id = ?"
        self.query(update, json.dumps(options), conversation)

    def set_deleted(self, conversation: int, deleted: bool, discarded: bool = False) -> None:
        """Delete or restore a conversation.

        One that is `discarded` was never begun, and is not listed among the deleted.
        """
        update = "UPDATE conversations SET deleted = ?, discarded = ? WHERE id = ?"
        self.query(update, time.time() if deleted else None, discarded, conversation)

    def set_head(self, conversation: int, head: int | None, when: float | None = None) -> None:
        """Move the head. This also brings back a chat that was deleted, as when another tab goes on with it."""
        with self.transaction():
            self.show_head(conversation, head)
            update = "UPDATE conversations SET updated = ?, deleted = NULL, discarded = 0 WHERE id = ?"
            self.query(update, when or time.time(), conversation)

    def show_head(self, conversation: int, head: int | None) -> None:
        """Show another branch. Looking is no change, so the conversation keeps its place in the list."""
        with self.transaction():
            leaving = "UPDATE messages SET visited = ? WHERE id = (SELECT head FROM conversations WHERE id = ?)"
            self.query(leaving, time.time(), conversation)
            self.query("UPDATE conversations SET head = ? WHERE id = ?", head, conversation)

    def add(
        self,
        conversation: int,
        parent: int | None,
        role: Role,
        speaker: str,
        content: Content = "",
        shown: Content | None = None,
        *,
        details: Mapping[str, Any] | None = None,
        hidden: bool = False,
        created: float | None = None,
        as_head: bool = True,
    ) -> int:
        """Add a message, and with `as_head` show its branch. Its siblings stay as they are."""
        insert = """INSERT INTO messages
                    (conversation, parent, role, speaker, text, parts, shown, shown_parts, details, hidden, created)
                    VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"""
        more = json.dumps(details or {}), hidden, created or time.time()
        with self.transaction():
            message = self.insert(insert, conversation, parent, role, speaker, *to_columns(content, shown), *more)
            if as_head:
                self.set_head(conversation, message)
        return message

    def write(self, message: int, content: Content, shown: Content | None, details: Mapping[str, Any]) -> None:
        update = "UPDATE messages SET text = ?, parts = ?, shown = ?, shown_parts = ?, details = ? WHERE id = ?"
        self.query(update, *to_columns(content, shown), json.dumps(details), message)

    def set_hidden(self, message: int, hidden: bool) -> None:
        self.query("UPDATE messages SET hidden = ? WHERE id = ?", hidden, message)

    def message(self, conversation: int, message: int) -> StoredMessage:
        select = f"SELECT {_MESSAGE} FROM messages WHERE id = ? AND conversation = ? AND deleted IS NULL"
        for row in self.query(select, message, conversation):
            return StoredMessage(*row)
        raise InputError("That message is no longer in this chat. It may have been deleted in another tab.")

    def branch(self, conversation: int, last: int = -1) -> list[StoredMessage]:
        """Return the branch that is shown, oldest first: all of it, or its `last` messages."""
        return self.path_to(self.conversation(conversation).head, last)

    def path_to(self, message: int | None, last: int = -1) -> list[StoredMessage]:
        select = f"""
            WITH RECURSIVE path(message) AS (
                VALUES (?) UNION ALL SELECT parent FROM path JOIN messages ON id = message LIMIT ?)
            SELECT {_MESSAGE} FROM path CROSS JOIN messages ON id = message"""
        return self.query_again(select, message, last, row=StoredMessage._make)[::-1]

    def below(self, conversation: int, parent: int | None) -> list[StoredMessage]:
        """Return every branch under a message, or with None the whole tree. A parent comes before its children."""
        select = f"""
            WITH RECURSIVE below AS (
                SELECT {_MESSAGE} FROM messages WHERE conversation = ? AND parent IS ? AND deleted IS NULL
                UNION ALL SELECT {_MESSAGE} FROM below JOIN messages ON messages.parent = below.id
                WHERE deleted IS NULL ORDER BY 1)
            SELECT * FROM below"""
        return list(map(StoredMessage._make, self.query(select, conversation, parent)))

    def newest(self, conversation: int, role: Role) -> StoredMessage | None:
        select = f"SELECT {_MESSAGE} FROM messages WHERE conversation = ? AND role = ? ORDER BY id DESC LIMIT 1"
        return next(map(StoredMessage._make, self.query(select, conversation, role)), None)

    def children(self, conversation: int, parent: int | None) -> list[int]:
        select = "SELECT id FROM messages WHERE conversation = ? AND parent IS ? AND deleted IS NULL ORDER BY id"
        return [child for (child,) in self.query(select, conversation, parent)]

    def show_version(self, conversation: int, message: int | None) -> None:
        """Of the branches that pass through a message, show the one that was shown last, or else the newest."""
        with self.transaction():
            if message is not None:
                self.message(conversation, message)
            below = self.below(conversation, message)
            leaves = {each.id for each in below} - {each.parent for each in below}
            select = """SELECT id FROM messages WHERE id IN (SELECT value FROM json_each(?))
                        ORDER BY id IS ? DESC, visited DESC, id DESC LIMIT 1"""
            found = self.query(select, json.dumps(list(leaves)), self.conversation(conversation).head)
            self.show_head(conversation, found[0][0] if found else message)


def open_store(data_dir: Path) -> Store:
    return Store(data_dir / "tokenloom.sqlite3")
