"""Snapshots of a database that may be in use, and the rotating backups in `backups/`."""

import os
import shutil
import sqlite3
from collections.abc import Callable
from datetime import date
from pathlib import Path
from typing import Final

from modules.storage.database.errors import StorageError, is_damage
from modules.storage.database.layout import BACKUPS
from modules.storage.database.soundness import check_integrity, file_size, reading

BACKUP_DAYS: Final = 7

_PATTERN: Final = "tokenloom-????-??-??*.sqlite3"
_DAY: Final = slice(len("tokenloom-"), len("tokenloom-YYYY-MM-DD"))
_SPARE_BYTES: Final = 50 * 2**20


def snapshot(database: Path, target: Path, is_cancelled: Callable[[], bool] = lambda: False) -> None:
    """Check a database and write it to a new file, as of one moment and without its free pages. No writer waits."""
    require_space(target.parent, file_size(database))
    with reading(database) as connection:
        connection.set_progress_handler(is_cancelled, 1000)
        check_integrity(connection)
        connection.execute("VACUUM INTO ?", [target.absolute().as_uri()])
    flush(target)


def backup_path(database: Path, label: str = "") -> Path:
    """Return where today's backup goes."""
    return database.parent / BACKUPS / f"tokenloom-{date.today()}{label}.sqlite3"


def back_up(database: Path, target: Path, is_cancelled: Callable[[], bool] = lambda: False) -> None:
    """Write a backup, and only then delete those of all but the last days on which one was made."""
    partial = target.with_name("partial")
    try:
        target.parent.mkdir(mode=0o700, exist_ok=True)
        try:
            partial.unlink(missing_ok=True)
            snapshot(database, partial, is_cancelled)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
        backups = _backups(database)
        kept = {target.name[_DAY], *sorted({path.name[_DAY] for path in backups})[-BACKUP_DAYS:]}
        for path in backups:
            if path.name[_DAY] not in kept:
                path.unlink()
    except (sqlite3.Error, OSError) as error:
        if is_damage(error):
            raise
        raise StorageError(f"Cannot back up the database to {target}: {error}.") from error


def damage_report(database: Path, cause: Exception) -> str:
    """Return the error message for a damaged database, which offers the newest backup."""
    advice = "Restore a backup with `tokenloom restore FILE`"
    if backups := _backups(database):
        newest = max(backups, key=lambda path: (path.name[_DAY], path.stat().st_mtime_ns))
        command = f'tokenloom restore "{newest}" --user-data-dir "{database.parent}"'
        advice = f"Restore a backup: the newest, of {newest.name[_DAY]}, with `{command}`"
    afresh = "Or move it away with its -wal file to start afresh"
    return f"{database} is damaged ({cause}). Nothing is written to it. {advice}. {afresh}."


def require_space(folder: Path, size: int) -> None:
    """Refuse to fill the disk, on which the server's saves would then fail."""
    if (free := shutil.disk_usage(folder).free) < (needed := size + _SPARE_BYTES):
        raise OSError(f"it needs {needed >> 20:,} MB, and the disk has {free >> 20:,} MB free")


def flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file)


def _backups(database: Path) -> list[Path]:
    return list((database.parent / BACKUPS).glob(_PATTERN))
