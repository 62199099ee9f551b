"""Rows as the store returns them. JSON is parsed on demand, because a prompt reads thousands of messages."""

import json
from typing import Any, Literal, NamedTuple

Role = Literal["user", "assistant"]


class Attachment(NamedTuple):
    name: str
    text: str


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


class Message(NamedTuple):
    id: int
    parent: int | None
    role: Role
    speaker: str
    text: str
    """What later prompts get."""
    shown: str
    """What the reader gets, after extensions."""
    hidden: bool
    """Whether prompts leave it out."""
    created: float
    details_json: str
    attachments_json: str

    @property
    def details(self) -> dict[str, Any]:
        return dict(json.loads(self.details_json))

    @property
    def attachments(self) -> list[Attachment]:
        return (
            [] if self.attachments_json == "[]" else [Attachment(*pair) for pair in json.loads(self.attachments_json)]
        )


def columns(record: type[Conversation | Message], table: str) -> str:
    return ", ".join(f"{table}.{name.removesuffix('_json')}" for name in record._fields)
