"""Chats and notebooks, as trees of messages in one SQLite file. The database is the truth, not the browser."""

from modules.storage.database.errors import StorageError
from modules.storage.database.records import Conversation, StoredMessage
from modules.storage.database.store import Store, open_store

__all__ = ["Conversation", "StorageError", "Store", "StoredMessage", "open_store"]
