"""The typed message that the store, the prompt builder, the APIs and the remote client share, and a chat of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Final, Literal, NamedTuple, Self

THINK: Final = "<think>"
END_THINK: Final = "</think>"

Role = Literal["system", "user", "assistant", "tool"]
Tools = Sequence[Mapping[str, Any]]
"""Function definitions, in OpenAI's form."""


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    """A model's thinking. Its markup is kept as it was written, so that the reply can be continued exactly."""

    text: str
    before: str = f"{THINK}\n"
    after: str = f"\n{END_THINK}\n\n"


@dataclass(frozen=True, slots=True)
class Image:
    url: str
    detail: str | None = None


class Attachment(NamedTuple):
    """The text of a file."""

    name: str
    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """A JSON object."""


@dataclass(frozen=True, slots=True)
class ToolResult:
    call_id: str
    text: str


@dataclass(frozen=True, slots=True)
class OtherPart:
    """A part that we do not read, such as audio. Only a remote server is given it."""

    fields: Mapping[str, Any]


Part = Text | Reasoning | Image | Attachment | ToolCall | ToolResult | OtherPart


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    parts: tuple[Part, ...]
    speaker: str = ""
    """The name that a transcript gives it."""
    extra: Mapping[str, Any] | None = None
    """A client's other fields, for the chat template or the remote server."""

    @classmethod
    def of(cls, role: Role, text: str, speaker: str = "") -> Self:
        return cls(role, (Text(text),), speaker)

    @property
    def text(self) -> str:
        """What it says, or what its tool returned."""
        return "\n".join([part.text for part in self.parts if isinstance(part, Text | ToolResult)])

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Reasoning))

    @property
    def attachments(self) -> list[Attachment]:
        return [part for part in self.parts if isinstance(part, Attachment)]

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]

    @property
    def prompt_text(self) -> str:
        """Its text after its attachments, which come first so that they can be prefilled while the user types."""
        if not (files := self.attachments):
            return self.text
        return "\n\n".join([*(f"[File: {name}]\n{body}\n[End of {name}]" for name, body in files), self.text]).rstrip()

    @property
    def raw_text(self) -> str:
        """Its reasoning and text as the model wrote them, with their markup."""
        thoughts = (part.before + part.text + part.after for part in self.parts if isinstance(part, Reasoning))
        return "".join([*thoughts, self.text])

    def with_text(self, text: str) -> Self:
        """Return a copy with one text, in the place of its first."""
        others = [part for part in self.parts if not isinstance(part, Text)]
        place = next((index for index, part in enumerate(self.parts) if isinstance(part, Text)), len(others))
        return replace(self, parts=(*others[:place], Text(text), *others[place:]))

    def without_reasoning(self) -> Self:
        parts = tuple([part for part in self.parts if not isinstance(part, Reasoning)])
        return self if len(parts) == len(self.parts) else replace(self, parts=parts)


@dataclass(frozen=True)
class Chat:
    """Messages, and what is asked of the next one. A server that has its own template takes this as its prompt."""

    messages: Sequence[Message]
    tools: Tools = ()
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    continues: bool = False
    """Whether the reply goes on from the end of the last message, which is the assistant's."""
    template_options: Mapping[str, Any] = field(default_factory=dict)
    """`chat_template_kwargs`, with `enable_thinking` among them if it was given."""
    reasoning_effort: str | None = None
    thinking_budget: int | None = None

    @property
    def offered_tools(self) -> Tools:
        return () if self.tool_choice == "none" else self.tools

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")


Prompt = str | Sequence[int] | Chat


def guess_tokens(prompt: object) -> int:
    """Estimate a prompt's length without a tokenizer. Three bytes a token errs on the safe side for most text."""
    if isinstance(prompt, Chat):
        return sum(8 + guess_tokens(message.prompt_text) for message in prompt.messages)
    if isinstance(prompt, str):
        return len(prompt.encode(errors="replace")) // 3
    return len(prompt) if isinstance(prompt, list | tuple) else 0
