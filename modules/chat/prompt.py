"""From messages to what `generate_reply` takes. The page's chats and the API's go through here."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Final

from modules.chat.fitting import fit_chat
from modules.chat.formats import Turn, chat_format, ends_in_thinking
from modules.chat.thinking import ThinkingBudget
from modules.chat.tools import BARE, PLAIN, CallFormat, call_format, call_schema, forced_functions, in_plain_text
from modules.context import Prompt, context_limit, require_text, with_bos
from modules.errors import InputError
from modules.filters import Filter
from modules.messages import END_THINK, THINK, Messages, guess_tokens, text_of
from modules.model import AnyModel, Model
from modules.remote.model import RemoteModel
from modules.settings import Settings

_BUDGETS: Final = {"minimal": 128, "low": 512, "medium": 2048}  # tokens, for a template that knows no reasoning_effort
_AROUND_A_TURN: Final = 8  # tokens that a remote server's template adds, at most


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
    if _is_forced(chat):  # the call is then the whole answer, and nothing else may shape or cut it
        forced_functions(chat)
        unset = ("stop", "stopping_strings", "custom_stopping_strings", *settings.constraints)
        settings = settings.model_copy(update={name: Settings.model_fields[name].default for name in unset})
    if not isinstance(model, Model):
        return _write_remote(model, chat, settings, limit)
    if native := call_format(model.tokenizer.chat_template or ""):
        with suppress(InputError):  # some templates refuse other servers' call ids, or two calls in a turn
            return _write_local(model, chat, settings, names, limit, native)
    return _write_local(model, chat, settings, names, limit, None)


def _write_remote(model: RemoteModel, chat: Messages, settings: Settings, limit: int | None) -> ChatPrompt:
    def size(messages: Sequence[Mapping[str, Any]]) -> int:
        tokens = model.encode("\n".join(map(text_of, messages)))
        return (
            guess_tokens(Messages(messages)) if tokens is None else len(tokens) + _AROUND_A_TURN * (len(messages) + 1)
        )

    opening = text_of(chat.messages[-1]) if chat.continues else ""
    given = chat.messages[:-1] if chat.continues and not opening else chat.messages  # that is a new turn
    kept = fit_chat(given, size, limit, settings) if limit else list(given)
    values, calls = settings.model_dump() | {"truncation_length": 0}, PLAIN
    if limit:
        values["max_new_tokens"] = min(settings.max_new_tokens, limit - size(kept))
    options = {name: value for name, value in chat.template_options.items() if name != "speaker"}
    sent = replace(chat, messages=kept, continues=bool(opening), template_options=options)
    needs_help = _is_forced(chat) and not model.dialect.enforces_calls
    if needs_help or (chat.tools and not model.dialect.takes_tools):
        turns = [dict(each) if each["role"] == "user" else _as_turn(each, "messages") for each in kept]
        sent = replace(sent, messages=in_plain_text(turns, chat.offered_tools), tools=(), tool_choice="auto")
        if _is_forced(chat):
            values["json_schema"], calls = call_schema(chat), BARE
    return ChatPrompt(sent, values, [], len(given) - len(kept), _opens_thinking(opening), calls)


def _write_local(
    model: Model,
    chat: Messages,
    settings: Settings,
    names: tuple[str, str],
    limit: int | None,
    native: CallFormat | None,
) -> ChatPrompt:
    layout, template = chat_format(model, *names), model.tokenizer.chat_template or ""
    turns = [_as_turn(message, f"messages[{index}]") for index, message in enumerate(chat.messages)]
    opening = turns.pop()["content"] if chat.continues else ""
    options = dict(chat.template_options) | (
        {"reasoning_effort": chat.reasoning_effort} if chat.reasoning_effort else {}
    )
    if layout.can_think and options.get("enable_thinking") and not opening:
        opening = f"{THINK}\n"
    tools = chat.offered_tools
    if native and tools:
        options["tools"] = list(tools)

    def encode(kept: list[Turn]) -> list[int]:
        return with_bos(
            model.tokenizer, layout.encode(kept if native else in_plain_text(kept, tools), opening, options), settings
        )

    kept = fit_chat(turns, lambda some: len(encode(some)), limit, settings) if limit else turns
    tokens = encode(kept)
    is_thinking = ends_in_thinking(model.tokenizer, tokens) or _opens_thinking(opening)

    values = settings.adding_stops(*layout.stops()).model_dump() | {"truncation_length": 0}
    if limit:
        values["max_new_tokens"] = min(settings.max_new_tokens, limit - len(tokens))
    calls = native or PLAIN
    if _is_forced(chat):
        values["grammar_string"] = calls.grammar(chat)
    if is_thinking and not settings.constraint_trigger:
        values["constraint_trigger"] = END_THINK
    budget = chat.thinking_budget
    if budget is None and "reasoning_effort" not in template:
        budget = _BUDGETS.get(chat.reasoning_effort or "")
    filters: list[Filter] = [] if budget is None else [ThinkingBudget(budget, is_thinking)]
    return ChatPrompt(tokens, values, filters, len(turns) - len(kept), is_thinking, calls)


def _is_forced(chat: Messages) -> bool:
    return chat.tool_choice not in ("auto", "none")


def _opens_thinking(text: str) -> bool:
    return text.rfind(THINK) > text.rfind(END_THINK)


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
