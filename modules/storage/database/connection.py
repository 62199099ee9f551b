"""The SQLite file: opening it, bringing it up to date, transactions and checkpoints."""

import json
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Final

from filelock import FileLock

from modules.storage.database.backups import back_up, backup_path, damage_report
from modules.storage.database.errors import StorageError, is_damage, result_code
from modules.storage.database.layout import sidecar
from modules.storage.database.migration import migrate, schema_version, unsupported_reason
from modules.storage.database.schema import STEPS
from modules.storage.database.soundness import file_size, reading, remove_stamp, require_sound, signature, stamp

_BUSY_SECONDS: Final = 3600  # an import of the largest file holds the write lock for minutes
_RETRY_SECONDS: Final = 0.02
_QUIET_SECONDS: Final = 0.4
_IN_MEMORY: Final = Path(":memory:")


class Database:
    """A SQLite connection that is safe to use from any thread, and beside other processes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Condition(threading.RLock())
        self._closed = threading.Event()
        self._damage: str | None = None
        self._latest: tuple[object, list[Any]] = None, []
        with self._explained():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            _require_usable(path)
            self._connection = sqlite3.connect(path, _BUSY_SECONDS, check_same_thread=False, isolation_level=None)
            for pragma in ("journal_mode = WAL", "foreign_keys = ON", "secure_delete = ON"):
                self.query(f"PRAGMA {pragma}")
            if path == _IN_MEMORY:
                migrate(self._connection)
            elif schema_version(self._connection) < len(STEPS):
                self._upgrade()
            self.query("PRAGMA busy_timeout = 0")  # from here on, _execute does the waiting
        if path != _IN_MEMORY:
            self._checkpoint()
            threading.Thread(target=self._checkpoint_when_quiet, name="checkpoint", daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._checkpoint()
            self._closed.set()
            self._connection.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit all of the changes inside, or none. Transactions nest."""
        with self._lock, self._explained():
            if self._connection.in_transaction:
                yield
                return
            with self._connection:
                self._execute("BEGIN IMMEDIATE")
                yield

    def query(self, statement: str, *values: object) -> list[Any]:
        with self._lock, self._explained():
            return self._execute(statement, values).fetchall()

    def query_again(self, statement: str, *values: object, row: Callable[[Any], Any]) -> list[Any]:
        """Run a query whose long result is soon wanted again. The latest is cached until anything changes."""
        with self._lock:
            key = statement, values, self.query("SELECT total_changes(), data_version FROM pragma_data_version")
            if self._connection.in_transaction:  # it may yet be rolled back
                return list(map(row, self.query(statement, *values)))
            if self._latest[0] != key:
                self._latest = key, list(map(row, self.query(statement, *values)))
            return list(self._latest[1])

    def insert(self, statement: str, *values: object) -> int:
        with self._lock, self._explained():
            return self._execute(statement, values).lastrowid or 0

    def preference(self, name: str, default: Any = None) -> Any:
        rows = self.query("SELECT value FROM preferences WHERE name = ?", name)
        return json.loads(rows[0][0]) if rows else default

    def prefer(self, name: str, value: object) -> None:
        self.query("INSERT OR REPLACE INTO preferences VALUES (?, ?)", name, json.dumps(value))

    def back_up(self, is_cancelled: Callable[[], bool]) -> None:
        """Make today's backup, unless it is there. Reads and writes go on meanwhile."""
        with self._explained():
            if not (target := backup_path(self._path)).exists():
                back_up(self._path, target, is_cancelled)

    def compact(self) -> None:
        """Rewrite the search indexes and the file, so that no deleted text is left in them. Reads go on meanwhile."""
        indexes = self.query("SELECT name FROM sqlite_master WHERE sql LIKE 'CREATE VIRTUAL TABLE % USING fts5%'")
        with self._explained(), closing(sqlite3.connect(self._path, _BUSY_SECONDS, isolation_level=None)) as connection:
            for (index,) in indexes:
                connection.execute(f"INSERT INTO {index} ({index}) VALUES ('optimize')")
            connection.execute("VACUUM")
        self._checkpoint()

    def _execute(self, statement: str, values: Sequence[object] = ()) -> sqlite3.Cursor:
        """Wait for another connection's write to end. SQLite's own wait would hold up our readers too."""
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                return self._connection.execute(statement, values)
            except sqlite3.OperationalError as error:
                is_waiting = result_code(error) == sqlite3.SQLITE_BUSY and not self._connection.in_transaction
                if not is_waiting or time.monotonic() > deadline:
                    raise
            self._lock.wait(_RETRY_SECONDS)

    def _upgrade(self) -> None:
        with FileLock(sidecar(self._path, "lock")):  # an import may be starting at the same moment
            version = schema_version(self._connection)
            if 0 < version < len(STEPS):
                back_up(self._path, backup_path(self._path, f"-schema-{version}"))
            migrate(self._connection)

    def _checkpoint(self) -> None:
        """Move the WAL into the main file and empty it, unless another connection is in the way."""
        with self._lock, suppress(StorageError, OSError):
            if not (self._damage or self._closed.is_set() or self._path == _IN_MEMORY):
                [(is_busy, _, _)] = self.query("PRAGMA wal_checkpoint(TRUNCATE)")
                if not is_busy:
                    stamp(self._path)

    def _checkpoint_when_quiet(self) -> None:
        """Checkpoint once writes pause, so an idle server's file is whole, and a commit only appends to the WAL."""
        wal, seen = sidecar(self._path, "wal"), b""
        while not self._closed.wait(_QUIET_SECONDS):
            with suppress(OSError):
                earlier, seen = seen, signature(wal)
                if seen == earlier and file_size(wal):
                    self._checkpoint()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, UnicodeError) as error:
            if is_damage(error):
                self._stop_writing(error)
            raise StorageError(self._damage or f"Cannot use {self._path}: {error}.") from error

    def _stop_writing(self, cause: Exception) -> None:
        """Refuse further writes, which would spread the damage."""
        with self._lock:
            self._damage = damage_report(self._path, cause)
            if hasattr(self, "_connection"):
                with suppress(sqlite3.Error):
                    self._connection.execute("PRAGMA query_only = ON")
                with suppress(OSError):
                    remove_stamp(self._path)


def _require_usable(path: Path) -> None:
    try:
        require_sound(path)
        if file_size(path):
            with reading(path) as connection:
                if reason := unsupported_reason(connection):
                    raise StorageError(f"{path} {reason}. Move it away, or pass another --user-data-dir.")
    except sqlite3.Error as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_READONLY_ROLLBACK:  # the very first start was cut short
            raise
