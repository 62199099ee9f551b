"""Make an intent that arrives twice happen once. Its sender names it with a ticket, which is stored with its change."""

import json
from collections.abc import Callable
from typing import Final, TypeVar

from modules.storage.database.connection import Database

_KEPT: Final = 20_000  # the latest tickets
_Result = TypeVar("_Result")


def is_done(database: Database, ticket: object) -> bool:
    return bool(ticket and database.query("SELECT 1 FROM intents WHERE ticket = ?", str(ticket)))


def once(database: Database, ticket: object, change: Callable[[], _Result]) -> _Result:
    """Make the change in a transaction, or return its first result, which is JSON and holds no message's text."""
    with database.transaction():
        for (stored,) in database.query("SELECT result FROM intents WHERE ticket = ?", str(ticket)):
            first: _Result = json.loads(stored)
            return first
        result = change()
        if ticket:
            added = database.insert(
                "INSERT INTO intents (ticket, result) VALUES (?, ?)", str(ticket), json.dumps(result)
            )
            database.query("DELETE FROM intents WHERE id <= ?", added - _KEPT)
        return result
