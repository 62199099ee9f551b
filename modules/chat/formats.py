"""How a model wants a conversation written, and which stops that implies."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, Protocol, cast

from modules.backends.contract import Tokenizer
from modules.errors import InputError, describe
from modules.messages import END_THINK, THINK
from modules.model import Model

Turn = dict[str, Any]
"""A message whose `content` is text."""

_MARKS: Final = ("FIRSTQUESTION", "FIRSTANSWER", "SECONDQUESTION")


class ChatFormat(Protocol):
    @property
    def can_think(self) -> bool: ...

    def encode(self, turns: Sequence[Turn], opening: str, options: Mapping[str, Any]) -> list[int]:
        """The prompt for the next reply, which begins with `opening`. `options` are a template's variables."""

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
    can_think: bool = False

    def encode(self, turns: Sequence[Turn], opening: str, options: Mapping[str, Any]) -> list[int]:
        prefixes = {"system": self.system_prefix, "user": f"{self.user}: ", "assistant": f"{self.assistant}: "}
        lines = [prefixes[turn["role"]] + self._tidy(turn) for turn in turns]
        if self.can_think and options.get("enable_thinking") is False and THINK not in opening:
            opening = f"{THINK}\n{END_THINK}{opening}"
        last = f"{options.get('speaker', self.assistant)}:{' ' * bool(opening[:1].strip())}{opening}"
        return self.tokenizer.encode(self.separator.join([*lines, last]))

    def stops(self) -> list[str]:
        return [f"\n{self.user}:", f"\n{self.assistant}:"]

    def _tidy(self, turn: Turn) -> str:
        """Where a blank line separates turns, one inside a question would end it early."""
        text: str = turn["content"].strip()
        return re.sub(r"\n\s*\n", "\n", text) if self.separator == "\n\n" and turn["role"] != "assistant" else text


class TemplateFormat:
    """The model's own chat template."""

    def __init__(self, model: Model) -> None:
        self._tokenizer, self._spell = cast(Any, model.tokenizer), model.vocabulary.spell
        self.can_think = THINK in (model.tokenizer.chat_template or "")

    def encode(self, turns: Sequence[Turn], opening: str, options: Mapping[str, Any]) -> list[int]:
        prompt = self._encode_turns(turns, options)
        # The opening is added by us, because templates trim a last message and drop its thinking.
        if ends_in_thinking(self._tokenizer, prompt):
            if opening.lstrip().startswith(THINK):
                opening = opening.lstrip().removeprefix(THINK).removeprefix("\n")
            elif END_THINK not in opening and (opening or options.get("enable_thinking") is False):
                opening = f"{END_THINK}\n\n{opening}"
        return prompt + self._spell(opening)

    def stops(self) -> list[str]:
        turns = [
            {"role": role, "content": mark} for role, mark in zip(("user", "assistant", "user"), _MARKS, strict=True)
        ]
        between = self._tokenizer.render_chat(turns).partition(_MARKS[1])[2].partition(_MARKS[2])[0]
        closing = self._tokenizer.render_chat(turns[:2]).partition(_MARKS[1])[2]
        tokens = self._tokenizer.encode(between)
        controls = [self._tokenizer.piece(token).decode() for token in tokens if token in self._tokenizer.specials]
        stops = [closing, between.removeprefix(closing), *controls]
        return [stop.rstrip() for stop in stops if stop.strip()]

    def _encode_turns(self, turns: Sequence[Turn], options: Mapping[str, Any]) -> list[int]:
        failure: Exception = ValueError("it leaves out a system message")
        for reshape in _RESHAPINGS:
            shaped = reshape(list(turns))
            try:
                if self._keeps_system_text(shaped, options):
                    return list(self._tokenizer.encode_chat(shaped, add_generation_prompt=True, **options))
            except Exception as error:  # a template refuses a role by raising whatever it likes
                failure = error
        raise InputError(f"messages: the model's chat template cannot write them: {describe(failure)}") from failure

    def _keeps_system_text(self, turns: list[Turn], options: Mapping[str, Any]) -> bool:
        marks = {index: f"SYSTEM{index}TEXT" for index, turn in enumerate(turns) if turn["role"] == "system"}
        marked = [turn | {"content": marks.get(index, "text")} for index, turn in enumerate(turns)]
        text = self._tokenizer.render_chat(marked, **options) if marks else ""
        return all(mark in text for mark in marks.values())


def chat_format(model: Model, user: str, character: str) -> ChatFormat:
    tokenizer, name = model.tokenizer, re.split(r"[/\\]", model.name)[-1].lower()
    if tokenizer.chat_template:
        return TemplateFormat(model)
    if tokenizer.kind == "world":
        return SpeakerFormat(tokenizer, "User", "Assistant", "\n\n", "System: ", can_think="g1" in name)
    if "rwkv" in name and "raven" in name:  # the weights of Pile models do not show how they were tuned
        return SpeakerFormat(tokenizer, "Bob", "Alice", "\n\n")
    if tokenizer.kind == "pile" and "instruct" in name:
        return SpeakerFormat(tokenizer, "Q", "A", "\n\n")
    return SpeakerFormat(tokenizer, user, character, "\n\n" if tokenizer.kind == "pile" else "\n")


def ends_in_thinking(tokenizer: Tokenizer, prompt: Sequence[int]) -> bool:
    tail = b"".join(map(tokenizer.piece, prompt[-2 * len(THINK) :]))
    return tail.rstrip().endswith(THINK.encode())


def _alternate(turns: list[Turn]) -> list[Turn]:
    """Merge plain neighbours of one role, and let the user speak first."""
    merged: list[Turn] = []
    for turn in turns:
        if merged and merged[-1]["role"] == turn["role"] != "tool" and "tool_calls" not in merged[-1]:
            turn = turn | {"content": f"{merged.pop()['content']}\n\n{turn['content']}"}
        merged.append(turn)
    first = int(bool(merged) and merged[0]["role"] == "system")
    if not merged[first:] or merged[first]["role"] == "assistant":
        merged.insert(first, {"role": "user", "content": ""})
    return merged


def _fold_system(turns: list[Turn]) -> list[Turn]:
    return _alternate([turn | {"role": "user"} if turn["role"] == "system" else turn for turn in turns])


_RESHAPINGS: Final[tuple[Callable[[list[Turn]], list[Turn]], ...]] = (list, _alternate, _fold_system)
