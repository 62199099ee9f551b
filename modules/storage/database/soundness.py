"""Check a database without writing to it, so that one that we cannot trust stays as it was found."""

import logging
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Final

from modules.storage.database.errors import DamageError, is_damage, result_code
from modules.storage.database.layout import new_replaced_folder, sidecar

logger = logging.getLogger(__name__)

_STAMP: Final = "stamp"
_WRITE_VERSION: Final = 18  # the header's byte that is 1 for a rollback journal and 2 for WAL


@contextmanager
def reading(path: Path, *, with_wal: bool = True) -> Iterator[sqlite3.Connection]:
    """Open A read-only connection."""
    uri = f"{path.absolute().as_uri()}?mode=ro&immutable={int(not with_wal)}"
    with closing(sqlite3.connect(uri, uri=True, isolation_level=None)) as connection:
        connection.text_factory = lambda data: data.decode(errors="replace")
        yield connection


def require_sound(path: Path) -> None:
    """Raise on damage. A file that is just as we left it is not read, and a -wal of another file is set aside."""
    wal = sidecar(path, "wal")
    if not file_size(path):
        if file_size(wal):  # SQLite would delete it, and it may be all that is left
            raise DamageError("only its -wal file is left")
    elif file_size(wal) or not _is_stamped(path):
        if file_size(wal) and not _is_in_wal_mode(path):
            _set_wal_aside(path)
        try:
            check_file(path)
        except sqlite3.Error as error:
            if not (is_damage(error) and file_size(wal)):
                raise
            _set_wal_aside(path)


def check_file(path: Path, *, with_wal: bool = True) -> None:
    with reading(path, with_wal=with_wal) as connection:
        check_integrity(connection)


def check_integrity(connection: sqlite3.Connection) -> None:
    """Read the whole database, and raise on damage."""
    try:
        [(finding,)] = connection.execute("PRAGMA integrity_check(1)")
    except sqlite3.Error as error:
        if result_code(error) == sqlite3.SQLITE_ERROR:
            raise DamageError(str(error)) from error
        raise
    except UnicodeError:  # SQLite's complaint quotes the damage
        raise DamageError("its schema cannot be read") from None
    if finding != "ok" and "readonly" not in finding:  # SQLite 3.44 wants to write while it checks the index
        raise DamageError(finding.rpartition("\n")[2])


def stamp(path: Path) -> None:
    """Record the file's size and time as we leave it, so that the next start can skip the integrity check."""
    if not _is_stamped(path):
        status = path.stat()
        # Backdated, because a write within the same tick of the file system's clock would leave the time unchanged.
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns - 1))
        sidecar(path, _STAMP).write_bytes(signature(path))


def remove_stamp(path: Path) -> None:
    sidecar(path, _STAMP).unlink(missing_ok=True)


def signature(path: Path) -> bytes:
    """Return A file's size and modification time, which a write changes."""
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}".encode()


def file_size(path: Path) -> int:
    """Return a file's size, or 0 if there is no such file."""
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return 0


def _is_stamped(path: Path) -> bool:
    with suppress(OSError):
        return sidecar(path, _STAMP).read_bytes() == signature(path)
    return False


def _is_in_wal_mode(path: Path) -> bool:
    """Whether a file is in WAL mode. Our backups are not, so a -wal beside one is never its own."""
    if _is_stamped(path):  # closing a file drops the POSIX locks of this process's other connections to it
        return True
    with path.open("rb") as file:
        return file.read(_WRITE_VERSION + 1)[_WRITE_VERSION:] != b"\1"


def _set_wal_aside(path: Path) -> None:
    """Move aside a crashed database's -wal, when a copy has taken that database's place.

    Raise if the copy is damaged.
    """
    check_file(path, with_wal=False)
    wal, folder = sidecar(path, "wal"), new_replaced_folder(path.parent)
    wal.rename(folder / wal.name)
    logger.warning("%s does not belong to %s, and was moved to %s.", wal.name, path, folder)
