"""The SQLite file: opening it, bringing it up to date, and transactions."""

import json
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from modules.errors import TokenloomError
from modules.store.schema import STEPS
from modules.store.soundness import DAMAGE, damaged, objection


class StorageError(TokenloomError):
    """The database or a file cannot be read or written."""


class Database:
    """Safe to use from any thread."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.RLock()
        self._damage: str | None = None
        self._latest: tuple[object, list[Any]] = None, []
        with self._explained():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if problem := objection(path):
                raise StorageError(f"{path} {problem}.")
            self._connection = sqlite3.connect(path, check_same_thread=False, isolation_level=None)
            [(version,)] = self.query("PRAGMA user_version")
            self._connection.executescript("PRAGMA journal_mode = WAL; PRAGMA foreign_keys = ON;")
            for reached, step in enumerate(STEPS[version:], version + 1):
                self._connection.executescript(f"BEGIN IMMEDIATE; {step} PRAGMA user_version = {reached}; COMMIT;")

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All of the changes inside, or none. These nest."""
        with self._lock, self._explained():
            if self._connection.in_transaction:
                yield
                return
            with self._connection:
                self._connection.execute("BEGIN IMMEDIATE")
                yield

    def query(self, statement: str, *values: object) -> list[Any]:
        with self._lock, self._explained():
            return self._connection.execute(statement, values).fetchall()

    def query_again(self, statement: str, *values: object, row: Callable[[Any], Any]) -> list[Any]:
        """For a long result that is soon wanted again. The latest is kept until anything changes."""
        with self._lock:
            key = statement, values, self.query("SELECT total_changes(), data_version FROM pragma_data_version")
            if self._connection.in_transaction:  # it may yet be rolled back
                return list(map(row, self.query(statement, *values)))
            if self._latest[0] != key:
                self._latest = key, list(map(row, self.query(statement, *values)))
            return list(self._latest[1])

    def insert(self, statement: str, *values: object) -> int:
        with self._lock, self._explained():
            return self._connection.execute(statement, values).lastrowid or 0

    def preference(self, name: str, default: Any = None) -> Any:
        rows = self.query("SELECT value FROM preferences WHERE name = ?", name)
        return json.loads(rows[0][0]) if rows else default

    def prefer(self, name: str, value: object) -> None:
        self.query("INSERT OR REPLACE INTO preferences VALUES (?, ?)", name, json.dumps(value))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, UnicodeError) as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in DAMAGE:
                self._damage = f"{self._path} {damaged(str(error))}."
                with suppress(sqlite3.Error):
                    self._connection.execute("PRAGMA query_only = ON")  # writing would spread it
            raise StorageError(self._damage or f"Cannot use {self._path}: {error}.") from error
