"""How a model wants a conversation written, and which stops that implies."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Final, Literal, NamedTuple, Protocol, cast

from modules.backends.contract import Tokenizer
from modules.errors import ModelError, describe
from modules.model import Model

_MARKS: Final = ("FIRSTQUESTION", "FIRSTANSWER", "SECONDQUESTION")


class Turn(NamedTuple):
    role: Literal["system", "user", "assistant"]
    text: str


class ChatFormat(Protocol):
    def encode(self, turns: Sequence[Turn], label: str, line: str) -> list[int]:
        """The prompt for the next reply. `line` is how the reply's line starts: by default its `label`, `Name:`."""

    def stops(self) -> list[str]:
        """What the model writes when it goes past its own turn."""


@dataclass(frozen=True)
class SpeakerFormat:
    """Lines of `Name: text`, for RWKV and for models without a chat template."""

    tokenizer: Tokenizer
    user: str
    assistant: str
    separator: str = "\n"
    system_prefix: str = ""

    def encode(self, turns: Sequence[Turn], label: str, line: str) -> list[int]:
        prefixes = {"system": self.system_prefix, "user": f"{self.user}: ", "assistant": f"{self.assistant}: "}
        lines = [prefixes[turn.role] + self._tidy(turn) for turn in turns]
        last = f"{self.assistant}:{line.removeprefix(label)}" if line.startswith(label) else line
        return self.tokenizer.encode(self.separator.join([*lines, last.rstrip(" ")]))

    def stops(self) -> list[str]:
        return [f"\n{self.user}:", f"\n{self.assistant}:"]

    def _tidy(self, turn: Turn) -> str:
        """Where a blank line separates turns, one inside a question would end it early."""
        collapse = self.separator == "\n\n" and turn.role != "assistant"
        return re.sub(r"\n\s*\n", "\n", turn.text).strip() if collapse else turn.text.strip()


class TemplateFormat:
    """The model's own chat template."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = cast(Any, tokenizer)

    def encode(self, turns: Sequence[Turn], label: str, line: str) -> list[int]:
        failure: Exception = ValueError("it leaves out the system text")
        for reshape in _RESHAPINGS:
            messages = _messages(reshape(list(turns)))
            try:
                if self._keeps_system_text(messages):
                    prompt = self._tokenizer.encode_chat(messages, add_generation_prompt=True)
                    return [*prompt, *self._tokenizer.encode(line.removeprefix(label).strip(" "))]
            except Exception as error:  # a template refuses a role by raising whatever it likes
                failure = error
        raise ModelError(f"The model's chat template cannot write this chat: {describe(failure)}") from failure

    def stops(self) -> list[str]:
        messages = _messages([Turn("user", _MARKS[0]), Turn("assistant", _MARKS[1]), Turn("user", _MARKS[2])])
        between = self._tokenizer.render_chat(messages).partition(_MARKS[1])[2].partition(_MARKS[2])[0]
        closing = self._tokenizer.render_chat(messages[:2]).partition(_MARKS[1])[2]
        tokens = self._tokenizer.encode(between)
        controls = [self._tokenizer.piece(token).decode() for token in tokens if token in self._tokenizer.specials]
        stops = [closing, between.removeprefix(closing), *controls]
        return [stop.rstrip() for stop in stops if stop.strip()]

    def _keeps_system_text(self, messages: list[dict[str, str]]) -> bool:
        if messages[0]["role"] != "system":
            return True
        marked = [{"role": "system", "content": _MARKS[0]}, *messages[1:3]]
        return _MARKS[0] in self._tokenizer.render_chat(marked)


def chat_format(model: Model, user: str, character: str) -> ChatFormat:
    tokenizer, name = model.tokenizer, re.split(r"[/\\]", model.name)[-1].lower()
    if tokenizer.chat_template:
        return TemplateFormat(tokenizer)
    if tokenizer.kind == "world":
        return SpeakerFormat(tokenizer, "User", "Assistant", "\n\n", "System: ")
    if "rwkv" in name and "raven" in name:  # the weights of Pile models do not show how they were tuned
        return SpeakerFormat(tokenizer, "Bob", "Alice", "\n\n")
    if tokenizer.kind == "pile" and "instruct" in name:
        return SpeakerFormat(tokenizer, "Q", "A", "\n\n")
    return SpeakerFormat(tokenizer, user, character, "\n\n" if tokenizer.kind == "pile" else "\n")


def _messages(turns: list[Turn]) -> list[dict[str, str]]:
    return [{"role": turn.role, "content": turn.text} for turn in turns]


def _alternate(turns: list[Turn]) -> list[Turn]:
    """Merge neighbours of one role, and let the user speak first."""
    merged = [Turn(role, "\n\n".join(turn.text for turn in run)) for role, run in groupby(turns, lambda t: t.role)]
    first = int(merged[0].role == "system")
    if merged[first:] and merged[first].role == "assistant":
        merged.insert(first, Turn("user", ""))
    return merged


def _fold_system(turns: list[Turn]) -> list[Turn]:
    return _alternate([Turn("user", turn.text) if turn.role == "system" else turn for turn in turns])


_RESHAPINGS: Final[tuple[Callable[[list[Turn]], list[Turn]], ...]] = (list, _alternate, _fold_system)
