"""Make an intent that arrives twice happen once. Its request id is stored with its change."""

import json
from collections.abc import Callable
from typing import Final, TypeVar

from modules.storage.database.connection import Database

_KEPT: Final = 20_000  # the latest request ids
_Result = TypeVar("_Result")


def is_done(database: Database, request_id: object) -> bool:
    return bool(request_id and database.query("SELECT 1 FROM intents WHERE request_id = ?", str(request_id)))


def once(database: Database, request_id: object, change: Callable[[], _Result]) -> _Result:
    """Make the change in a transaction, or return its first result, which is JSON and holds no message's text."""
    with database.transaction():
        for (stored,) in database.query("SELECT result FROM intents WHERE request_id = ?", str(request_id)):
            first: _Result = json.loads(stored)
            return first
        result = change()
        if request_id:
            added = database.insert(
                "INSERT INTO intents (request_id, result) VALUES (?, ?)", str(request_id), json.dumps(result)
            )
            database.query("DELETE FROM intents WHERE id <= ?", added - _KEPT)
        return result
