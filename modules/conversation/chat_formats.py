"""How a model wants a conversation written, and which stops that implies."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from os.path import commonprefix
from typing import Any, Final, Literal, Protocol

from modules.core.messages import END_THINK, THINK, Message
from modules.core.openai_messages import to_openai
from modules.core.templates.rendering import RunawayError, render_template
from modules.errors import InputError, describe
from modules.models.model import Model
from modules.storage.library.cards import DEFAULT_CHARACTER
from modules.weights.tokenizers.chat import ChatTokenizer

_Turn = dict[str, Any]
"""A message as a Jinja template takes it."""
Style = Literal["instruct", "chat", "chat-instruct"]
Rendered = str | list[int]

_MARKS: Final = ("FIRSTQUESTION", "FIRSTANSWER", "SECONDQUESTION")
_TRANSCRIPT: Final = "{{transcript}}"


class ChatFormat(Protocol):
    @property
    def can_think(self) -> bool: ...

    def render(self, messages: Sequence[Message], opening: str, options: Mapping[str, Any]) -> Rendered:
        """Return the prompt for the next reply, which begins with `opening`. `options` are a template's variables."""

    def stops(self) -> list[str]:
        """Return what the model writes when it goes past its own turn."""


@dataclass(frozen=True)
class SpeakerFormat:
    """Lines of `Name: text`, for RWKV, for the chat style and for models without a chat template."""

    user: str
    assistant: str
    separator: str = "\n"
    system_prefix: str = ""
    can_think: bool = False
    uses_speakers: bool = False
    """Whether a turn is labelled with its own `speaker`."""
    next_speaker: str = ""

    def render(self, messages: Sequence[Message], opening: str, options: Mapping[str, Any]) -> str:
        if self.can_think and options.get("enable_thinking") is False and THINK not in opening:
            opening = f"{THINK}\n{END_THINK}{opening}"
        space = " " if opening[:1].strip() else ""
        last = f"{self.next_speaker or self.assistant}:{space}{opening}"
        return self.separator.join([*map(self.line, messages), last])

    def stops(self) -> list[str]:
        return [f"\n{self.user}:", f"\n{self.assistant}:"]

    def line(self, message: Message) -> str:
        text = message.prompt_text.strip()
        if self.separator == "\n\n" and message.role != "assistant":  # a blank line would end the question early
            text = re.sub(r"\n\s*\n", "\n", text)
        if message.role == "system":
            return self.system_prefix + text
        label = self.user if message.role == "user" else self.assistant
        return f"{message.speaker or label if self.uses_speakers else label}: {text}"


RWKV_FORMATS: Final = {
    "RWKV World": SpeakerFormat("User", "Assistant", "\n\n", "System: "),
    "RWKV G1": SpeakerFormat("User", "Assistant", "\n\n", "System: ", can_think=True),
    "RWKV Raven": SpeakerFormat("Bob", "Alice", "\n\n"),
    "RWKV Q and A": SpeakerFormat("Q", "A", "\n\n"),
}


@dataclass(frozen=True)
class Layout:
    """Who talks, and how the user wants that written."""

    user: str = "User"
    character: str = "Assistant"
    style: Style = "instruct"
    instruction: str = ""
    """What the chat-instruct style asks for."""
    template: str | SpeakerFormat | None = None
    """In place of the model's own."""
    speaker: str = ""
    """Who has the next line, if not the character."""
    for_user: bool = False
    """Whether the model is to write the user's turn."""

    @property
    def name_stops(self) -> tuple[str, ...]:
        """Return the stops for a speaker's line, which ends a character's turn.

        The plain assistant may write dialogues.
        """
        is_plain = self.style == "instruct" and self.character == DEFAULT_CHARACTER
        return () if is_plain else (f"\n{self.user}:", f"\n{self.character}:")

    def arrange(self, turns: list[Message]) -> list[Message]:
        """Return the messages for the style. The chat-instruct style makes one request of the whole chat."""
        if self.style != "chat-instruct":
            return turns
        transcript = "\n".join(map(SpeakerFormat(self.user, self.character, uses_speakers=True).line, turns))
        request = self.instruction if _TRANSCRIPT in self.instruction else f"{self.instruction}\n\n{_TRANSCRIPT}"
        return [Message.of("user", request.replace(_TRANSCRIPT, transcript).strip())]


class TemplateFormat:
    """A Jinja template. The model's tokenizer encodes it if it can, because that keeps typed control tokens as text."""

    def __init__(self, model: Model, source: str, for_user: bool, layout: Layout) -> None:
        self._model, self._for_user = model, for_user
        self.can_think = THINK in source
        tokenizer = model.vocabulary and model.vocabulary.tokenizer
        names = {"name1": layout.user, "name2": layout.character}  # for templates that came from other tools
        self._render: Callable[..., str] = partial(render_template, source, **names)
        self._write: Callable[..., Any] = self._render
        if isinstance(tokenizer, ChatTokenizer):
            chosen = None if source == tokenizer.chat_template else source
            self._render = partial(tokenizer.render_chat, chat_template=chosen, **names)
            self._write = partial(tokenizer.encode_chat, chat_template=chosen, **names)

    def render(self, messages: Sequence[Message], opening: str, options: Mapping[str, Any]) -> Rendered:
        prompt: Any
        turns = list(map(_for_template, messages))
        if self._for_user:  # all that comes before the user's first letter, whichever that is
            asked = ([*turns, {"role": "user", "content": letter}] for letter in "A7")
            prompt = commonprefix([self._write_turns(each, options) for each in asked])
        else:
            prompt = self._write_turns(turns, options)
        # The opening is added by us, because templates trim a last message and drop its thinking.
        if self._model.ends_in_thinking(prompt):
            if opening.lstrip().startswith(THINK):
                opening = opening.lstrip().removeprefix(THINK).removeprefix("\n")
            elif END_THINK not in opening and (opening or options.get("enable_thinking") is False):
                opening = f"{END_THINK}\n\n{opening}"
        if isinstance(prompt, list):
            return prompt + self._model.require_vocabulary().spell(opening)
        return str(prompt + opening)

    def stops(self) -> list[str]:
        roles = ("user", "assistant", "user")
        turns = [{"role": role, "content": mark} for role, mark in zip(roles, _MARKS, strict=True)]
        own, following = _MARKS[:2] if self._for_user else _MARKS[1:]
        try:
            between = self._render(turns).partition(own)[2].partition(following)[0]
            closing = self._render(turns[: _MARKS.index(following)]).partition(own)[2]
        except Exception as error:
            raise InputError(f"The chat template cannot write a plain exchange: {describe(error)}") from error
        stops = [closing, _turn_opening(closing, between)]
        if self._model.vocabulary:
            tokenizer = self._model.vocabulary.tokenizer
            stops += [
                tokenizer.piece(token).decode() for token in tokenizer.encode(between) if token in tokenizer.specials
            ]
        return [stop.rstrip() for stop in stops if stop.strip()]

    def _write_turns(self, turns: Sequence[_Turn], options: Mapping[str, Any]) -> Any:
        failure: Exception = ValueError("it leaves out a system message")
        for reshape in _RESHAPINGS:
            shaped = reshape(list(turns))
            try:
                if self._keeps_system_text(shaped, options):
                    return self._write(shaped, add_generation_prompt=True, **options)
            except RunawayError:
                raise
            except Exception as error:  # a template refuses a role by raising whatever it likes
                failure = error
        raise InputError(f"messages: the model's chat template cannot write them: {describe(failure)}") from failure

    def _keeps_system_text(self, turns: list[_Turn], options: Mapping[str, Any]) -> bool:
        marks = {index: f"SYSTEM{index}TEXT" for index, turn in enumerate(turns) if turn["role"] == "system"}
        marked: list[_Turn] = []
        for index, turn in enumerate(turns):
            marked.append(turn | {"content": marks.get(index, "text")})
            if marked[-2:] == marked[-4:-2]:  # one more exchange of the same shape tells nothing new
                del marked[-2:]
        text = self._render(marked, **options) if marks else ""
        return all(mark in text for mark in marks.values())


def chat_format(model: Model, layout: Layout) -> ChatFormat | None:
    """Return the format for a model and a layout. None leaves the writing to a remote model's server."""
    chosen = None if layout.style == "chat" else layout.template or own_format(model)
    for_user = layout.for_user and layout.style != "chat-instruct"
    if isinstance(chosen, str):
        return TemplateFormat(model, chosen, for_user, layout)
    if chosen is None:
        if layout.style != "chat" and model.capabilities.own_template:
            return None
        is_rwkv = model.vocabulary and model.vocabulary.tokenizer.kind in ("pile", "world")
        chosen = SpeakerFormat(layout.user, layout.character, "\n\n" if is_rwkv else "\n", uses_speakers=True)
    return replace(chosen, next_speaker=chosen.user if for_user else layout.speaker)


def own_format(model: Model) -> str | SpeakerFormat | None:
    """Return the template that a local model came with, or the format that an RWKV model was tuned on."""
    if not model.vocabulary:
        return None
    tokenizer, name = model.vocabulary.tokenizer, re.split(r"[/\\]", model.name)[-1].lower()
    if tokenizer.chat_template:
        return tokenizer.chat_template
    if tokenizer.kind == "world":
        return RWKV_FORMATS["RWKV G1" if "g1" in name else "RWKV World"]
    if "rwkv" in name and "raven" in name:  # the weights of Pile models do not show how they were tuned
        return RWKV_FORMATS["RWKV Raven"]
    return RWKV_FORMATS["RWKV Q and A"] if tokenizer.kind == "pile" and "instruct" in name else None


def _for_template(message: Message) -> _Turn:
    """Convert a message for a template, which takes the content as a text, and a call's arguments as an object."""
    turn = to_openai(message)
    for call in turn.get("tool_calls", ()):
        with suppress(ValueError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return {"content": ""} | turn


def _turn_opening(closing: str, between: str) -> str:
    """Return what begins the next turn. A label such as `Q:` counts only where the template has it: not in `FAQ:`."""
    opening = between.removeprefix(closing)
    if opening[:1].isspace() or opening.startswith(("<", "[")):
        return opening
    return (closing[-1] if closing[-1:].isspace() else "\n") + opening


def _alternate(turns: list[_Turn]) -> list[_Turn]:
    """Merge plain neighbours of one role, and let the user speak first."""
    merged: list[_Turn] = []
    for turn in turns:
        if merged and merged[-1]["role"] == turn["role"] != "tool" and "tool_calls" not in merged[-1]:
            turn = turn | {"content": f"{merged.pop()['content']}\n\n{turn['content']}"}
        merged.append(turn)
    first = int(bool(merged) and merged[0]["role"] == "system")
    if not merged[first:] or merged[first]["role"] == "assistant":
        merged.insert(first, {"role": "user", "content": ""})
    return merged


def _fold_system(turns: list[_Turn]) -> list[_Turn]:
    return _alternate([turn | {"role": "user"} if turn["role"] == "system" else turn for turn in turns])


_RESHAPINGS: Final[tuple[Callable[[list[_Turn]], list[_Turn]], ...]] = (list, _alternate, _fold_system)
