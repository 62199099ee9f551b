"""Which version of the schema a database has, and bringing it to another."""

import sqlite3

from modules.storage.database.schema import FUNCTIONS, STEPS


def schema_version(connection: sqlite3.Connection) -> int:
    [(version,)] = connection.execute("PRAGMA user_version")
    return int(version)


def unsupported_reason(connection: sqlite3.Connection) -> str | None:
    """Return why the database must be left alone, if it must."""
    [(version, tables)] = connection.execute(
        "SELECT user_version, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version"
    )
    if version > len(STEPS):
        return "was written by a newer Tokenloom, and opens only after an update"
    return "is not Tokenloom's database" if version <= 0 < tables else None


def migrate(connection: sqlite3.Connection, target: int = len(STEPS)) -> None:
    """Run the steps that the database lacks, each in a transaction."""
    version = schema_version(connection)
    for name, function in FUNCTIONS.items():
        connection.create_function(name, -1, function)
    for reached, step in enumerate(STEPS[version:target], version + 1):
        with connection:
            connection.executescript(f"BEGIN IMMEDIATE; {step} PRAGMA user_version = {reached}; COMMIT;")
