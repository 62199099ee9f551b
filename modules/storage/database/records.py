"""Rows as the store returns them. JSON is parsed on demand, because a prompt reads thousands of messages."""

import json
from typing import Any, NamedTuple

from modules.core.messages import Attachment, Message, Role
from modules.storage.database.parts import NO_PARTS, from_columns


class Conversation(NamedTuple):
    id: int
    kind: str
    character: str
    title: str
    head: int | None
    updated: float
    pinned: bool
    deleted: float | None
    options_json: str
    follows_text: bool
    """Whether a document's title is its first line, and changes with it."""

    @property
    def options(self) -> dict[str, Any]:
        return dict(json.loads(self.options_json))


class StoredMessage(NamedTuple):
    id: int
    parent: int | None
    role: Role
    speaker: str
    text: str
    """Its text part, as later prompts get it."""
    shown: str
    """Its text part, as the reader gets it."""
    hidden: bool
    """Whether prompts leave it out."""
    created: float
    details_json: str
    parts_json: str
    shown_parts_json: str | None

    @property
    def details(self) -> dict[str, Any]:
        return dict(json.loads(self.details_json))

    @property
    def message(self) -> Message:
        """The message as later prompts get it."""
        return Message(self.role, from_columns(self.text, self.parts_json), self.speaker)

    @property
    def displayed(self) -> Message:
        """The message as the reader gets it, after extensions."""
        return Message(self.role, from_columns(self.shown, self.shown_parts_json or self.parts_json), self.speaker)

    @property
    def attachments(self) -> list[Attachment]:
        return [] if self.parts_json == NO_PARTS else self.message.attachments


def columns(record: type[Conversation | StoredMessage], table: str) -> str:
    return ", ".join(f"{table}.{name.removesuffix('_json')}" for name in record._fields)
