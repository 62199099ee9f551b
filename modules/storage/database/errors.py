"""What can go wrong with the database."""

import sqlite3

from modules.errors import TokenloomError


class StorageError(TokenloomError):
    """The database or a file cannot be read or written."""


class DamageError(sqlite3.DatabaseError):
    """Corruption that a check found, in the form in which SQLite reports what it meets by itself."""

    sqlite_errorcode = sqlite3.SQLITE_CORRUPT


def result_code(error: Exception) -> int:
    """Return SQLite's primary result code, or 0 for an error that is not SQLite's."""
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def is_damage(error: Exception) -> bool:
    return result_code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
