"""Chats and notebooks, as trees of messages in one SQLite file. The database is the truth, not the browser."""

from modules.storage.database.errors import StorageError
from modules.storage.database.records import Attachment, Conversation, Message, Role
from modules.storage.database.store import Store, open_store

__all__ = ["Attachment", "Conversation", "Message", "Role", "StorageError", "Store", "open_store"]
