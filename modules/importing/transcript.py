"""A chat on its way in or out, in the form that Tokenloom exports as JSON."""

import hashlib
from collections.abc import Iterator
from typing import Annotated, Any, Final, Literal, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PrivateAttr, field_validator, model_validator

from modules.chat.chats import title_from
from modules.chat.options import ChatOptions
from modules.core.events import FinishReason
from modules.core.files import as_text, json_bytes
from modules.core.limits import LARGEST_FILE, MOST_FILE_VALUES, json_values
from modules.core.messages import Attachment
from modules.importing.provenance import Provenance, packed
from modules.replies.receipts import save_receipt
from modules.reply_formats.reply_parser import parts_of
from modules.storage.database import Store
from modules.storage.database.bulk import StagedChat, run_in_batches

FORMAT: Final = "tokenloom-chat"
_READABLE_SHARE: Final = 0.25  # of what an imported file may hold
Text = Annotated[str, AfterValidator(as_text)]
# Its line breaks stay as they are, because tokens refer to places in it.
Said = Annotated[str, AfterValidator(lambda text: text.encode(errors="replace").decode())]


class Origin(NamedTuple):
    """How another tool's chat refers to that tool's other files."""

    names_character: bool = True
    character: str = ""
    """The name of its character's file, if it gives that."""
    persona: str = ""
    """The picture that its user's messages have."""
    metadata: dict[str, Any] | None = None
    """SillyTavern's `chat_metadata`."""


class Line(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    parent: int | None = None
    """The place of an earlier line."""
    role: Literal["user", "assistant"]
    speaker: Text
    text: Said
    shown: Said | None = None
    hidden: bool = False
    created: float | None = None
    details: dict[str, Any] = {}
    attachments: list[Attachment] = []
    provenance: dict[str, Any] | str | None = None
    """Unparsed, because a long chat's would not fit in memory at once."""

    @property
    def shown_text(self) -> str:
        return self.text if self.shown is None else self.shown

    @field_validator("provenance")
    @classmethod
    def _readable(cls, given: dict[str, Any] | str | None) -> dict[str, Any] | str | None:
        if given is not None:
            Provenance.parse(given)
        return given

    @field_validator("details")
    @classmethod
    def _checked(cls, details: dict[str, Any]) -> dict[str, Any]:
        return _Details.model_validate(details).model_dump(exclude_unset=True)


class _Details(BaseModel):
    """The details of a message that the page reads."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    finish_reason: FinishReason | None = None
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
    _origin: Origin | None = PrivateAttr(None)

    @property
    def origin(self) -> Origin | None:
        """Where it came from. None for our own export, whose names are ours already."""
        return self._origin

    def coming_from(self, origin: Origin) -> Self:
        self._origin = origin
        return self

    @model_validator(mode="after")
    def _is_a_tree(self) -> Self:
        links = [*enumerate(line.parent for line in self.messages), (len(self.messages), self.head)]
        if any(link is not None and not 0 <= link < place for place, link in links):
            raise ValueError("a message follows one that is not before it")
        return self

    def append(self, versions: list[Line], chosen: int) -> None:
        """Add versions of the next message. What comes later follows the chosen one."""
        if versions:
            first = len(self.messages)
            self.messages += [line.model_copy(update={"parent": self.head}) for line in versions]
            self.head = first + chosen

    def fingerprint(self) -> str:
        """Return a hash of all that a user wrote or chose. Defaults are left out, so that a new option changes none."""
        said = self.model_dump(include={"character", "options", "messages"}, exclude_defaults=True)
        return hashlib.sha256(json_bytes(said, None)).hexdigest()

    def save(self, store: Store, key: str, changed: float | None = None) -> int:
        """Store it, and its id in the preference `key`. If another import got there first, that chat is returned.

        `changed` stands in for the date, if the messages have none.
        """
        chat = StagedChat(store, self.character, self.options.model_dump(exclude_defaults=True))
        ids: dict[int | None, int | None] = {None: None}

        def write() -> Iterator[None]:
            for place, line in enumerate(self.messages):
                raw, shown = ([*line.attachments, *parts_of(line.role, text)] for text in (line.text, line.shown_text))
                about: dict[str, Any] = {
                    "details": line.details,
                    "hidden": line.hidden,
                    "created": line.created or changed,
                }
                ids[place] = added = store.add(
                    chat.id, ids[line.parent], line.role, line.speaker, raw, shown, **about, as_head=False
                )
                if line.provenance is not None:
                    save_receipt(store, added, *Provenance.parse(line.provenance))
                yield

        run_in_batches(store, write())
        asked = next((line.text for line in self.messages if line.role == "user"), "")
        title = self.title or title_from(asked) or f"Chat with {self.character}"
        last = max(filter(None, (line.created for line in self.messages)), default=changed)
        with store.transaction():
            if not store.has(store.preference(key)):
                chat.publish(title, self.pinned, ids[self.head], last)
                store.prefer(key, chat.id)
            return int(store.preference(key))


def export_json(store: Store, chat: int) -> bytes:
    """Export every branch, with a line for each message.

    Each receipt holds a whole prompt. So that a long chat can be imported again, its later ones are packed.
    """
    with store.transaction():
        conversation, messages = store.conversation(chat), store.below(chat, None)
    places: dict[int | None, int] = {message.id: place for place, message in enumerate(messages)}
    lines, share = [], 0.0
    for message in messages:
        fields = {name: getattr(message, name) for name in Line.model_fields if name != "provenance"}
        fields |= {"text": message.message.raw_text, "shown": message.displayed.raw_text}
        line = Line.model_validate(fields | {"parent": places.get(message.parent)}).model_dump(exclude={"provenance"})
        if provenance := Provenance.load(store, message.id):
            data = json_bytes(readable := provenance.as_json(), None)
            share += max(len(data) / LARGEST_FILE, json_values(data) / MOST_FILE_VALUES)
            line["provenance"] = readable if share < _READABLE_SHARE else packed(data)
        lines.append(json_bytes(line, None))
    transcript = Transcript(
        title=conversation.title,
        character=conversation.character,
        pinned=conversation.pinned,
        options=ChatOptions.parse(conversation.options),
    )
    header = json_bytes(transcript.model_dump(exclude={"messages"}) | {"head": places.get(conversation.head)})
    return header.removesuffix(b"\n}") + b',\n  "messages": [\n    ' + b",\n    ".join(lines) + b"\n  ]\n}\n"


def export_markdown(store: Store, chat: int) -> bytes:
    """Export the branch that is shown."""
    blocks = [f"# {store.conversation(chat).title or 'Chat'}"]
    for message in store.branch(chat):
        thinking, answer = message.displayed.reasoning, message.shown
        blocks.append(f"## {message.speaker} (hidden from the model)" if message.hidden else f"## {message.speaker}")
        blocks += [f"*Attached: {attachment.name}*" for attachment in message.attachments]
        blocks += ["\n".join(f"> {line}".rstrip() for line in thinking.splitlines()), answer]
    return ("\n\n".join(filter(None, blocks)) + "\n").encode()
