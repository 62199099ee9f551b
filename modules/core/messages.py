"""A chat before any template is applied. A remote server takes it as its prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

# A remote server's reasoning and tool calls come back in the reply's text between these, as a local model's do.
THINK, END_THINK = "<think>", "</think>"
CALL: Final = "<tool_call>"
END_CALL: Final = "</tool_call>"

Tools = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Messages:
    """`messages`, `tools` and `tool_choice` are in OpenAI's form. Content may be a list of parts, images too."""

    messages: Sequence[Mapping[str, Any]]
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


Prompt = str | Sequence[int] | Messages


def text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(text for part in content if (text := part.get("text") or part.get("refusal")))


def guess_tokens(prompt: object) -> int:
    """For a remote model, whose tokenizer we do not have. Three bytes a token errs on the safe side for most text."""
    if isinstance(prompt, Messages):
        return sum(8 + guess_tokens(text_of(message)) for message in prompt.messages)
    if isinstance(prompt, str):
        return len(prompt.encode(errors="replace")) // 3
    return len(prompt) if isinstance(prompt, list | tuple) else 0
