"""A chat on its way in or out, in the form that Tokenloom exports as JSON."""

import hashlib
from typing import Annotated, Any, Final, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator

from modules.chat.chats import title_from
from modules.chat.options import ChatOptions
from modules.chat.splitting import split_thinking
from modules.files import as_text, json_bytes
from modules.store import Attachment, Role, Store

FORMAT: Final = "tokenloom-chat"
Text = Annotated[str, AfterValidator(as_text)]


class Line(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    parent: int | None = None
    """The place of an earlier line."""
    role: Role
    speaker: Text
    text: Text
    shown: Text | None = None
    hidden: bool = False
    created: float | None = None
    details: dict[str, Any] = {}
    attachments: list[Attachment] = []

    @field_validator("details")
    @classmethod
    def _checked(cls, details: dict[str, Any]) -> dict[str, Any]:
        return _Details.model_validate(details).model_dump(exclude_unset=True)


class _Details(BaseModel):
    """What the page reads of them."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    finish_reason: Literal["stop", "length", "cancelled", "error"] | None = None
    stop_string: Text | None = None
    error: Text | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    dropped_messages: int | None = None
    dropped_tokens: int | None = None
    tokens_per_second: float | None = None
    greeting: int | None = None


class Transcript(BaseModel):
    format: Literal["tokenloom-chat"] = FORMAT
    version: int = Field(default=1, ge=1, le=1)
    title: Text = ""
    character: Text
    pinned: bool = False
    options: ChatOptions = Field(default_factory=ChatOptions)
    head: int | None = None
    messages: list[Line] = []

    @model_validator(mode="after")
    def _is_a_tree(self) -> Self:
        links = [*enumerate(line.parent for line in self.messages), (len(self.messages), self.head)]
        if any(link is not None and not 0 <= link < place for place, link in links):
            raise ValueError("a message follows one that is not before it")
        return self

    def append(self, versions: list[Line], chosen: int) -> None:
        """Versions of the next message. What comes later follows the chosen one."""
        if versions:
            first = len(self.messages)
            self.messages += [line.model_copy(update={"parent": self.head}) for line in versions]
            self.head = first + chosen

    def fingerprint(self) -> str:
        """Of all that a user wrote or chose in it. Defaults are left out, so that a new option changes none."""
        said = self.model_dump(include={"character", "options", "messages"}, exclude_defaults=True)
        return hashlib.sha256(json_bytes(said, None)).hexdigest()

    def save(self, store: Store, changed: float | None = None) -> int:
        """`changed` stands in for the date, if the messages have none."""
        ids: dict[int | None, int | None] = {None: None}
        with store.transaction():
            chat = store.create("chat", self.character, self.options.model_dump(exclude_defaults=True))
            for place, line in enumerate(self.messages):
                kept = {name: getattr(line, name) for name in ("details", "attachments", "hidden")}
                said = line.role, line.speaker, line.text, line.shown
                ids[place] = store.add(chat, ids[line.parent], *said, created=line.created or changed, **kept)
            asked = next((line.text for line in self.messages if line.role == "user"), "")
            store.set_title(chat, self.title or title_from(asked) or f"Chat with {self.character}")
            store.set_pinned(chat, self.pinned)
            last = max(filter(None, (line.created for line in self.messages)), default=changed)
            store.set_head(chat, ids[self.head], last)
        return chat


def export_json(store: Store, chat: int) -> bytes:
    """Every branch."""
    with store.transaction():
        conversation, messages = store.conversation(chat), store.below(chat, None)
    places: dict[int | None, int] = {message.id: place for place, message in enumerate(messages)}
    lines = [
        Line.model_validate(
            {name: getattr(message, name) for name in Line.model_fields} | {"parent": places.get(message.parent)}
        )
        for message in messages
    ]
    transcript = Transcript(
        title=conversation.title,
        character=conversation.character,
        pinned=conversation.pinned,
        options=ChatOptions.parse(conversation.options),
        head=places.get(conversation.head),
        messages=lines,
    )
    return json_bytes(transcript.model_dump())


def export_markdown(store: Store, chat: int) -> bytes:
    """The branch that is shown."""
    blocks = [f"# {store.conversation(chat).title or 'Chat'}"]
    for message in store.branch(chat):
        thinking, answer = split_thinking(message.shown) if message.role == "assistant" else ("", message.shown)
        blocks.append(f"## {message.speaker}{' (hidden from the model)' * message.hidden}")
        blocks += [f"*Attached: {attachment.name}*" for attachment in message.attachments]
        blocks += ["\n".join(f"> {line}".rstrip() for line in thinking.splitlines()), answer]
    return ("\n\n".join(filter(None, blocks)) + "\n").encode()
