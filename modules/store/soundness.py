"""Look a database over without writing to it, so that one that we cannot trust stays as it was found."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Final

from modules.store.schema import STEPS

DAMAGE: Final = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_ADVICE: Final = "Nothing is written to it. Restore a backup, or move it away with its -wal file to start afresh"


def objection(path: Path) -> str | None:
    """What is wrong with the file, if there is one."""
    if not (path.is_file() and path.stat().st_size):
        journal = Path(f"{path}-wal")  # SQLite would delete it, and it may be all that is left
        return damaged("only its -wal file is left") if journal.is_file() and journal.stat().st_size else None
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as connection:
            return _examine(connection)
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_READONLY_ROLLBACK:  # the very first start was cut short
            return None
        if error.sqlite_errorcode & 0xFF in (*DAMAGE, sqlite3.SQLITE_ERROR):
            return damaged(str(error))
        raise
    except UnicodeError:  # SQLite's complaint quotes the damage
        return damaged("its schema cannot be read")


def damaged(cause: str) -> str:
    return f"is damaged ({cause}). {_ADVICE}"


def _examine(connection: sqlite3.Connection) -> str | None:
    connection.text_factory = lambda data: data.decode(errors="replace")
    [(version, tables)] = connection.execute(
        "SELECT user_version, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version"
    )
    if version > len(STEPS):
        return "was written by a newer Tokenloom. Update, or pass another --user-data-dir"
    if version <= 0 < tables:
        return "is not Tokenloom's database. Move it away, or pass another --user-data-dir"
    for (finding,) in connection.execute("PRAGMA quick_check(1)"):
        if finding != "ok" and "readonly" not in finding:  # SQLite 3.44 wants to write while it checks the index
            return damaged(finding.rpartition("\n")[2])
    return None
