"""Keep a second server, or a restore, out of a data folder that is in use."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from modules.storage.database.errors import StorageError, result_code
from modules.storage.database.layout import SERVER_LOCK
from modules.storage.database.soundness import check_file, file_size


@contextmanager
def exclusive_use(data_dir: Path, advice: str) -> Iterator[None]:
    """Hold the folder's lock. The system releases it when a process dies, so a crash leaves none behind."""
    lock = FileLock(data_dir / SERVER_LOCK, timeout=0, thread_local=False)
    try:
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise StorageError(f"Another Tokenloom is using {data_dir}. {advice}") from None
    except OSError as error:
        raise StorageError(f"Cannot use {data_dir}: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()


def is_open_elsewhere(database: Path) -> bool:
    """Whether another program, such as an import, has the database open."""
    try:
        if file_size(database):
            check_file(database)  # the probe ends with a checkpoint, which must not write to a damaged file
            with closing(sqlite3.connect(database, timeout=0)) as probe:
                probe.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; ROLLBACK;")
    except sqlite3.Error as error:
        return result_code(error) == sqlite3.SQLITE_BUSY
    return False
