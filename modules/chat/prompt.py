"""From messages to what `generate_reply` takes. The page's chats and the API's go through here."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Final

from modules.chat.fitting import fit_chat
from modules.chat.formats import Turn, chat_format, ends_in_thinking
from modules.chat.thinking import ThinkingBudget
from modules.chat.tools import PLAIN, CallFormat, call_format, in_plain_text
from modules.context import Prompt, context_limit, require_text, with_bos
from modules.errors import InputError
from modules.filters import Filter
from modules.messages import END_THINK, THINK, Messages, guess_tokens, text_of
from modules.model import AnyModel, Model
from modules.settings import Settings

_BUDGETS: Final = {"minimal": 128, "low": 512, "medium": 2048}  # tokens, for a template that knows no reasoning_effort


@dataclass(frozen=True)
class ChatPrompt:
    prompt: Prompt
    settings: dict[str, Any]
    filters: list[Filter] = field(default_factory=list)
    dropped_messages: int = 0
    is_thinking: bool = False
    """Whether the reply begins inside a thinking block."""
    calls: CallFormat = PLAIN


def write_prompt(
    model: AnyModel,
    chat: Messages,
    settings: Settings,
    names: tuple[str, str] = ("User", "Assistant"),
    drop: bool = False,
) -> ChatPrompt:
    """Old turns are dropped only with `drop` or a `truncation_length`."""
    limit = context_limit(model, settings) if drop or settings.truncation_length else None
    if isinstance(model, Model):
        return _write_local(model, chat, settings, names, limit)
    kept = (
        fit_chat(chat.messages, lambda some: guess_tokens(Messages(some)), limit, settings) if limit else chat.messages
    )
    values = settings.model_dump() | {"truncation_length": 0}
    if limit:
        values["max_new_tokens"] = min(settings.max_new_tokens, limit - guess_tokens(Messages(kept)))
    options = {name: value for name, value in chat.template_options.items() if name != "speaker"}
    return ChatPrompt(
        replace(chat, messages=kept, template_options=options), values, [], len(chat.messages) - len(kept)
    )


def _write_local(
    model: Model, chat: Messages, settings: Settings, names: tuple[str, str], limit: int | None
) -> ChatPrompt:
    layout, template = chat_format(model, *names), model.tokenizer.chat_template or ""
    turns = [_as_turn(message, f"messages[{index}]") for index, message in enumerate(chat.messages)]
    opening = turns.pop()["content"] if chat.continues else ""
    options = dict(chat.template_options) | (
        {"reasoning_effort": chat.reasoning_effort} if chat.reasoning_effort else {}
    )
    if layout.can_think and options.get("enable_thinking") and not opening:
        opening = f"{THINK}\n"
    native, tools = call_format(template), () if chat.tool_choice == "none" else chat.tools
    if native and tools:
        options["tools"] = list(tools)

    def encode(kept: list[Turn]) -> list[int]:
        return with_bos(
            model.tokenizer, layout.encode(kept if native else in_plain_text(kept, tools), opening, options), settings
        )

    kept = fit_chat(turns, lambda some: len(encode(some)), limit, settings) if limit else turns
    tokens = encode(kept)
    is_thinking = ends_in_thinking(model.tokenizer, tokens) or opening.rfind(THINK) > opening.rfind(END_THINK)

    values = settings.model_dump() | {"stop": (*settings.stop, *layout.stops()), "truncation_length": 0}
    if limit:
        values["max_new_tokens"] = min(settings.max_new_tokens, limit - len(tokens))
    calls = native or PLAIN
    if chat.tool_choice not in ("auto", "none"):  # a call is then the whole answer, so its grammar is the constraint
        values |= dict.fromkeys(settings.constraints) | {"grammar_string": calls.grammar(chat)}
    if is_thinking and not settings.constraint_trigger:
        values["constraint_trigger"] = END_THINK
    budget = chat.thinking_budget
    if budget is None and "reasoning_effort" not in template:
        budget = _BUDGETS.get(chat.reasoning_effort or "")
    filters: list[Filter] = [] if budget is None else [ThinkingBudget(budget, is_thinking)]
    return ChatPrompt(tokens, values, filters, len(turns) - len(kept), is_thinking, calls)


def _as_turn(message: Mapping[str, Any], place: str) -> Turn:
    for part in message["content"] if isinstance(message.get("content"), list) else ():
        if part["type"] not in ("text", "refusal"):
            raise InputError(f"{place}.content has a part of type {part['type']}, and a local model reads only text.")
    turn = {**message, "content": require_text(text_of(message))}
    if calls := turn.pop("tool_calls", None):  # templates take the arguments as an object
        turn["tool_calls"] = [call | {"function": _with_parsed_arguments(call["function"])} for call in calls]
    return turn


def _with_parsed_arguments(function: dict[str, Any]) -> dict[str, Any]:
    try:
        return function | {"arguments": json.loads(function["arguments"] or "{}")}
    except (TypeError, ValueError):
        return function
