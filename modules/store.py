"""Chats and notebooks, as trees of messages in one SQLite file. The database is the truth, not the browser."""

import json
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, Literal

from modules.errors import InputError, TokenloomError

SCHEMA_VERSION: Final = 1
_SCHEMA: Final = f"""
BEGIN;
CREATE TABLE conversations (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    kind TEXT NOT NULL,                 -- chat, notebook or default
    character TEXT NOT NULL,
    title TEXT NOT NULL DEFAULT '',
    head INTEGER,                       -- the last message of the branch that is shown
    updated REAL NOT NULL
);
CREATE TABLE messages (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    conversation INTEGER NOT NULL REFERENCES conversations,
    parent INTEGER REFERENCES messages,
    role TEXT NOT NULL,                 -- user or assistant
    speaker TEXT NOT NULL,
    text TEXT NOT NULL,                 -- what later prompts get
    shown TEXT NOT NULL,                -- what the reader gets, after extensions
    details TEXT NOT NULL,              -- JSON: how the reply was made and why it ended
    created REAL NOT NULL
);
CREATE INDEX messages_by_parent ON messages (parent, conversation);
CREATE TABLE preferences (name TEXT PRIMARY KEY, value TEXT NOT NULL);
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""
_MESSAGE: Final = "id, parent, role, speaker, text, shown, details"
_CONVERSATION: Final = "id, kind, character, title, head"

Role = Literal["user", "assistant"]


class StorageError(TokenloomError):
    """The database cannot be read or written."""


@dataclass(frozen=True)
class Conversation:
    id: int
    kind: str
    character: str
    title: str
    head: int | None


@dataclass(frozen=True)
class Message:
    id: int
    parent: int | None
    role: Role
    speaker: str
    text: str
    shown: str
    details: Mapping[str, Any]


class Store:
    """Safe to use from any thread."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.RLock()
        with self._explained():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._database = sqlite3.connect(path, check_same_thread=False, isolation_level=None)
            [(version,)] = self._query("PRAGMA user_version")
            if version > SCHEMA_VERSION:
                raise StorageError(f"{path} was written by a newer Tokenloom. Update, or pass another --user-data-dir.")
            self._database.executescript("PRAGMA journal_mode = WAL; PRAGMA foreign_keys = ON;")
            if version == 0:
                self._database.executescript(_SCHEMA)

    def close(self) -> None:
        with self._lock:
            self._database.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All of the changes inside, or none. These nest."""
        with self._lock, self._explained():
            if self._database.in_transaction:
                yield
                return
            with self._database:
                self._database.execute("BEGIN IMMEDIATE")
                yield

    def create(self, kind: str, character: str = "") -> int:
        insert = "INSERT INTO conversations (kind, character, updated) VALUES (?, ?, ?)"
        return self._insert(insert, kind, character, time.time())

    def conversation(self, conversation: int) -> Conversation:
        for row in self._query(f"SELECT {_CONVERSATION} FROM conversations WHERE id = ?", conversation):
            return Conversation(*row)
        raise InputError("That chat is not in the database. Reload the page.")

    def conversations(self, kind: str) -> list[Conversation]:
        """The most recently changed come first."""
        select = f"SELECT {_CONVERSATION} FROM conversations WHERE kind = ? ORDER BY updated DESC, id DESC"
        return [Conversation(*row) for row in self._query(select, kind)]

    def set_title(self, conversation: int, title: str) -> None:
        self._query("UPDATE conversations SET title = ? WHERE id = ?", title, conversation)

    def set_head(self, conversation: int, head: int | None) -> None:
        self._query("UPDATE conversations SET head = ?, updated = ? WHERE id = ?", head, time.time(), conversation)

    def add(
        self, conversation: int, parent: int | None, role: Role, speaker: str, text: str = "", shown: str | None = None
    ) -> int:
        """Add a message and show its branch. Its siblings stay as they are."""
        insert = """INSERT INTO messages (conversation, parent, role, speaker, text, shown, details, created)
                    VALUES (?, ?, ?, ?, ?, ?, '{}', ?)"""
        with self.transaction():
            shown = text if shown is None else shown
            message = self._insert(insert, conversation, parent, role, speaker, text, shown, time.time())
            self.set_head(conversation, message)
        return message

    def write(self, message: int, text: str, shown: str, details: Mapping[str, Any]) -> None:
        update = "UPDATE messages SET text = ?, shown = ?, details = ? WHERE id = ?"
        self._query(update, text, shown, json.dumps(details), message)

    def remove_leaf(self, message: int) -> bool:
        """Delete a message, unless something follows it."""
        with self.transaction():
            if self._query("SELECT 1 FROM messages WHERE parent = ?", message):
                return False
            self._query("DELETE FROM messages WHERE id = ?", message)
            return True

    def branch(self, conversation: int, last: int = -1) -> list[Message]:
        """The branch that is shown, oldest first: all of it, or its `last` messages."""
        select = f"""
            WITH RECURSIVE branch(message) AS (
                SELECT head FROM conversations WHERE id = ?
                UNION ALL SELECT parent FROM messages JOIN branch ON id = message LIMIT ?)
            SELECT {_MESSAGE} FROM branch JOIN messages ON id = message ORDER BY id"""
        return [_message(row) for row in self._query(select, conversation, last)]

    def newest(self, conversation: int, role: Role) -> Message | None:
        select = f"SELECT {_MESSAGE} FROM messages WHERE conversation = ? AND role = ? ORDER BY id DESC LIMIT 1"
        return next(map(_message, self._query(select, conversation, role)), None)

    def children(self, conversation: int, parent: int | None) -> list[int]:
        select = "SELECT id FROM messages WHERE conversation = ? AND parent IS ? ORDER BY id"
        return [child for (child,) in self._query(select, conversation, parent)]

    def show_version(self, conversation: int, message: int) -> None:
        """Show the newest branch that passes through a message."""
        select = """
            WITH RECURSIVE below(message) AS (
                SELECT id FROM messages WHERE id = ? AND conversation = ?
                UNION ALL SELECT id FROM messages JOIN below ON parent = message)
            SELECT max(message) FROM below"""
        [(leaf,)] = self._query(select, message, conversation)
        if leaf is None:
            raise InputError("That message is not in this chat. Reload the page.")
        self.set_head(conversation, leaf)

    def preference(self, name: str, default: Any = None) -> Any:
        rows = self._query("SELECT value FROM preferences WHERE name = ?", name)
        return json.loads(rows[0][0]) if rows else default

    def prefer(self, name: str, value: object) -> None:
        self._query("INSERT OR REPLACE INTO preferences VALUES (?, ?)", name, json.dumps(value))

    def _query(self, statement: str, *values: object) -> list[Any]:
        with self._lock, self._explained():
            return self._database.execute(statement, values).fetchall()

    def _insert(self, statement: str, *values: object) -> int:
        with self._lock, self._explained():
            return self._database.execute(statement, values).lastrowid or 0

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, UnicodeError) as error:
            raise StorageError(f"Cannot use {self._path}: {error}.") from error


def _message(row: tuple[Any, ...]) -> Message:
    message, parent, role, speaker, text, shown, details = row
    return Message(message, parent, role, speaker, text, shown, json.loads(details))
