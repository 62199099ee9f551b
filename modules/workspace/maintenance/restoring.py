"""Put a backup in the data folder's place. All of it is unpacked and checked before anything there changes."""

import json
import os
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Final

from pydantic import TypeAdapter

from modules.engine.disk_cache import clear_states
from modules.errors import InputError
from modules.model_manager.options import ModelOptions
from modules.storage.content import SUFFIXES
from modules.storage.database import StorageError
from modules.storage.database.backups import flush, require_space
from modules.storage.database.errors import is_damage
from modules.storage.database.layout import DATABASE, STATES, new_replaced_folder, sidecar
from modules.storage.database.locking import exclusive_use, is_open_elsewhere
from modules.storage.database.migration import migrate, schema_version, unsupported_reason
from modules.storage.database.purging import RESTORED_AT
from modules.storage.database.soundness import file_size, require_sound
from modules.workspace.maintenance.archive import SCRATCH_PREFIX, unpack_archive

_CODE: Final = ("extensions", "cmd_flags.txt")  # flags can turn on extensions and a model's code, or open the server
_SQLITE_MAGIC: Final = b"SQLite format 3\0"


def restore(file: Path, data_dir: Path, allows_code: Callable[[Sequence[str]], bool]) -> Path | None:
    """Restore an archive, or a copy of the database alone. Returns the folder that keeps what was replaced."""
    try:
        with file.open("rb") as stream:
            is_database = stream.read(len(_SQLITE_MAGIC)) == _SQLITE_MAGIC
        with exclusive_use(data_dir, "Stop it first."), _staging(data_dir) as staged:
            if is_database:
                _copy_database(file, staged / DATABASE)
            else:
                unpack_archive(file, staged)
            _prepare_database(file, staged / DATABASE)
            names = {DATABASE} if is_database else _names_to_replace(staged, allows_code)
            if is_open_elsewhere(data_dir / DATABASE):
                raise StorageError(f"Another program, such as an import, has {data_dir / DATABASE} open. End it first.")
            replaced = _swap(staged, data_dir, names)
            with suppress(OSError):
                clear_states(data_dir / STATES)  # of chats that may now be gone
            return replaced
    except (sqlite3.Error, OSError) as error:
        problem = f"The database in {file} is damaged" if is_damage(error) else f"Cannot restore {file}"
        raise StorageError(f"{problem} ({error}).") from error


@contextmanager
def _staging(data_dir: Path) -> Iterator[Path]:
    """Make an empty folder on the data folder's disk, from which files can be moved in by renaming them."""
    folder = data_dir / f"{SCRATCH_PREFIX}restore"
    shutil.rmtree(folder, ignore_errors=True)  # left by a restore that was killed
    folder.mkdir(mode=0o700)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _copy_database(source: Path, target: Path) -> None:
    """Copy a database with its -wal file, which holds the last writes of one that was in use."""
    require_space(target.parent, file_size(source) + file_size(wal := sidecar(source, "wal")))
    shutil.copyfile(source, target)
    if file_size(wal):
        shutil.copyfile(wal, sidecar(target, "wal"))


def _prepare_database(file: Path, database: Path) -> None:
    """Check that a server can use it, and leave it as one file."""
    require_sound(database)
    with closing(sqlite3.connect(database, isolation_level=None)) as connection:
        if reason := unsupported_reason(connection) or _schema_mismatch(connection) or _unsafe_options(connection):
            raise InputError(f"The database in {file} {reason}.")
        connection.execute("PRAGMA journal_mode = DELETE")
        connection.execute("INSERT OR REPLACE INTO preferences VALUES (?, ?)", [RESTORED_AT, str(time.time())])


def _schema_mismatch(connection: sqlite3.Connection) -> str | None:
    """Say how the schema differs from ours.

    It must have our tables, and no trigger or view but ours, since those would run as the server writes.
    """

    def describe(database: sqlite3.Connection) -> tuple[set[object], set[object]]:
        columns = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table'"
        code = database.execute("SELECT sql FROM sqlite_master WHERE type IN ('trigger', 'view')")
        return set(database.execute(columns)), {tuple(sql.split()) for (sql,) in code}

    with closing(sqlite3.connect(":memory:")) as fresh:
        migrate(fresh, schema_version(connection))
        (our_columns, our_code), (columns, code) = describe(fresh), describe(connection)
    return None if our_columns and our_columns <= columns and our_code == code else "is not Tokenloom's database"


def _unsafe_options(connection: sqlite3.Connection) -> str | None:
    """Find remembered options that run code.

    A model is loaded with its remembered options, so a planted `trust_remote_code` would run code unasked.
    """
    try:
        for (value,) in connection.execute("SELECT value FROM preferences WHERE name = 'models'"):
            TypeAdapter(dict[str, ModelOptions]).validate_python(json.loads(value))
    except (ValueError, TypeError, RecursionError):
        return "has model options that are invalid, or that only flags may set"
    return None


def _names_to_replace(staged: Path, allows_code: Callable[[Sequence[str]], bool]) -> set[str]:
    """Return the archive's entries, and the folders of cards and such that it lacks.

    Anything else stays where it is.
    """
    entries = set(staged.iterdir())
    code = {path for path in entries if path.name.casefold() in _CODE}
    listed = [part for path in code for part in (path.iterdir() if path.is_dir() else [path])]
    if not (listed and allows_code(sorted(path.relative_to(staged).as_posix() for path in listed))):
        entries -= code
    for path in staged.rglob("*"):
        if path.is_file():
            flush(path)
    return {path.name for path in entries} | {f"{kind}s" for kind in SUFFIXES}


def _swap(staged: Path, data_dir: Path, names: set[str]) -> Path | None:
    """Move the old entries out and the new ones in. A failure, or Ctrl-C, moves them all back."""
    sidecars = {path.name for path in data_dir.glob(f"{DATABASE}-*")}
    replaced = new_replaced_folder(data_dir)
    # The database comes first, so that a kill in between is least likely to leave the folder without one.
    others = sorted(names - {DATABASE})
    moves = [
        *((data_dir / name, replaced / name) for name in (DATABASE, *sidecars)),
        (staged / DATABASE, data_dir / DATABASE),
        *((data_dir / name, replaced / name) for name in others),
        *((staged / name, data_dir / name) for name in others),
    ]
    try:
        with ExitStack() as undo:
            for source, target in moves:
                if os.path.lexists(source):
                    undo.callback(_move_back, source, target)
                    source.rename(target)
            undo.pop_all()
    finally:
        with suppress(OSError):  # they go only if they are empty
            replaced.rmdir()
            replaced.parent.rmdir()
    return replaced if replaced.exists() else None


def _move_back(source: Path, target: Path) -> None:
    """Undo a move, if it took place."""
    if not os.path.lexists(source):
        target.rename(source)
