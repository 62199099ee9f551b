"""From messages to what `generate_reply` takes. The page's chats and the API's go through here."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, Final, cast

from modules.backends.contract import Tokenizer
from modules.conversation.chat_formats import ChatFormat, Layout, Turn, Written, chat_format
from modules.conversation.context.characters import DEFAULT_CHARACTER
from modules.conversation.fitting import fit_chat
from modules.conversation.thinking_budget import ThinkingBudget
from modules.conversation.tools import (
    BARE,
    PLAIN,
    CallFormat,
    call_format,
    call_schema,
    forced_functions,
    in_plain_text,
)
from modules.core.messages import END_THINK, THINK, Messages, Prompt, guess_tokens, text_of
from modules.core.settings import Settings
from modules.errors import ContextError, InputError
from modules.filters import Filter
from modules.models.context_window import context_limit, encode_text, require_chance_to_fit, require_text, with_bos
from modules.models.local import AnyModel, Model, ends_in_thinking
from modules.models.remote.model import RemoteModel

_BUDGETS: Final = {"minimal": 128, "low": 512, "medium": 2048}  # tokens, for a template that knows no reasoning_effort
_AROUND_A_TURN: Final = 8  # tokens that a remote server's template adds, at most
_COUNTS_KEPT: Final = 2048
_LONGEST_COUNT_KEPT: Final = 20_000  # characters
_AS_USER: Final = "Write the next message of this chat as {user} would. Give only that message."


@dataclass(frozen=True)
class ChatPrompt:
    prompt: Prompt
    settings: dict[str, Any]
    filters: list[Filter] = field(default_factory=list)
    dropped_messages: int = 0
    is_thinking: bool = False
    """Whether the reply begins inside a thinking block."""


def write_prompt(model: AnyModel, chat: Messages, settings: Settings, layout: Layout, drop: bool = False) -> ChatPrompt:
    """Old turns are dropped only with `drop` or a `truncation_length`."""
    limit = context_limit(model, settings) if drop or settings.truncation_length else None
    older = chat.messages[:-1]
    staying = [*(each for each in older if each["role"] == "system" or not limit), *chat.messages[-1:]]
    said = (text_of(each).rpartition(END_THINK)[2] for each in staying)  # templates leave old reasoning out
    require_chance_to_fit(model, "".join(said), limit or model.context_size)
    if _is_forced(chat):  # the call is then the whole answer, and nothing else may shape or cut it
        forced_functions(chat)
        settings = settings.without("stop", "stopping_strings", "custom_stopping_strings", *settings.constraints)
    if (form := chat_format(model, layout)) is None:
        return _write_messages(cast(RemoteModel, model), chat, settings, layout, limit)
    if native := call_format(_own_template(model)):
        try:
            return _write_text(model, chat, settings, layout, form, limit, native)
        except InputError as error:  # some templates refuse other servers' call ids, or two calls in a turn
            if isinstance(error, ContextError):
                raise
    return _write_text(model, chat, settings, layout, form, limit, None)


def name_stops(layout: Layout) -> tuple[str, ...]:
    """A speaker's line ends a character's turn, or one in a transcript. The plain assistant may write dialogues."""
    is_plain = layout.style == "instruct" and layout.character == DEFAULT_CHARACTER
    return () if is_plain else (f"\n{layout.user}:", f"\n{layout.character}:")


def count_tokens(model: AnyModel, prompt: Prompt) -> int:
    """A guess, for a remote server that will not tell."""
    if isinstance(prompt, Messages):
        text = "\n".join(map(text_of, prompt.messages))
        return count_tokens(model, text) + _AROUND_A_TURN * (len(prompt.messages) + 1)
    if not isinstance(prompt, str):
        return len(prompt)
    if isinstance(model, Model):
        if len(prompt) > _LONGEST_COUNT_KEPT:
            return len(encode_text(model.tokenizer, prompt))
        return model.vocabulary.cached("token counts", partial(_counter, model.tokenizer))(prompt)
    return guess_tokens(prompt) if (tokens := model.encode(prompt)) is None else len(tokens)


def _counter(tokenizer: Tokenizer) -> Callable[[str], int]:
    """Each turn of a chat counts the same messages again."""
    return lru_cache(maxsize=_COUNTS_KEPT)(lambda text: len(tokenizer.encode(text)))


def _write_messages(
    model: RemoteModel, chat: Messages, settings: Settings, layout: Layout, limit: int | None
) -> ChatPrompt:
    def arranged(turns: list[Turn]) -> list[Turn]:
        request = [{"role": "user", "content": _AS_USER.format(user=layout.user)}]
        turns = layout.arrange(turns) + request * (layout.for_user and layout.style == "instruct")
        return [{key: value for key, value in turn.items() if key != "speaker"} for turn in [*turns, *begun]]

    given = list(map(dict, chat.messages))
    opening = text_of(last := given.pop()) if chat.continues else ""
    begun = [last] if opening else []  # an empty one is a new turn
    kept, values = _fit(model, given, lambda turns: Messages(arranged(turns)), limit, settings)
    sent, calls = replace(chat, messages=arranged(kept), continues=bool(opening)), PLAIN
    dialect, answer = model.dialect, settings.json_schema if chat.offered_tools else None
    needs_help = (
        not dialect.enforces_calls if _is_forced(chat) else answer is not None and not dialect.mixes_calls_and_schema
    )
    if needs_help or (chat.tools and not dialect.takes_tools):
        turns = [dict(each) if each["role"] == "user" else _as_turn(each, at) for at, each in enumerate(sent.messages)]
        sent = replace(sent, messages=in_plain_text(turns, chat.offered_tools), tools=(), tool_choice="auto")
        if _is_forced(chat) or answer is not None:
            values["json_schema"], calls = call_schema(chat, answer), BARE
    values["reply_format"] = calls.name if chat.offered_tools else "chat"
    return ChatPrompt(sent, values, [], len(given) - len(kept), _opens_thinking(opening))


def _write_text(
    model: AnyModel,
    chat: Messages,
    settings: Settings,
    layout: Layout,
    form: ChatFormat,
    limit: int | None,
    native: CallFormat | None,
) -> ChatPrompt:
    turns = [_as_turn(message, index) for index, message in enumerate(chat.messages)]
    require_text("".join([turn["content"] for turn in turns]))
    opening = turns.pop()["content"] if chat.continues else ""
    options = dict(chat.template_options) | (
        {"reasoning_effort": chat.reasoning_effort} if chat.reasoning_effort else {}
    )
    if form.can_think and options.get("enable_thinking") and not opening:
        opening = f"{THINK}\n"
    tools = chat.offered_tools
    if native and tools:
        options["tools"] = list(tools)
    known: dict[int, Written] = {}  # by how many turns are kept

    def write(kept: list[Turn]) -> Written:
        if len(kept) not in known:
            written = form.write(layout.arrange(kept if native else in_plain_text(kept, tools)), opening, options)
            if isinstance(model, Model):
                tokens = model.tokenizer.encode(written) if isinstance(written, str) else written
                written = with_bos(model.tokenizer, tokens, settings)
            known[len(kept)] = written
        return known[len(kept)]

    kept, values = _fit(model, turns, write, limit, settings.adding_stops(*form.stops()))
    is_thinking = ends_in_thinking(model, write(kept)) or _opens_thinking(opening)
    calls = native or PLAIN
    values["reply_format"] = calls.name if tools else "chat"
    if _is_forced(chat):
        values["grammar_string"] = calls.grammar(chat)
    elif tools and settings.constraints:
        values["tool_grammar"] = calls.grammar(chat)
    filters: list[Filter] = []
    if isinstance(model, Model):
        if is_thinking and not settings.constraint_trigger:
            values["constraint_trigger"] = END_THINK
        budget = chat.thinking_budget
        if budget is None and "reasoning_effort" not in _own_template(model):
            budget = _BUDGETS.get(chat.reasoning_effort or "")
        filters = [] if budget is None else [ThinkingBudget(budget, is_thinking)]
    return ChatPrompt(write(kept), values, filters, len(turns) - len(kept), is_thinking)


def _fit(
    model: AnyModel, turns: list[Turn], write: Callable[[list[Turn]], Prompt], limit: int | None, settings: Settings
) -> tuple[list[Turn], dict[str, Any]]:
    """The turns that stay, and the settings with the room that they leave."""
    values = settings.model_dump() | {"truncation_length": 0}
    if not limit:
        return turns, values
    weigh = partial(count_tokens, model) if isinstance(model, Model) else None
    kept, size = fit_chat(turns, lambda some: count_tokens(model, write(some)), limit, settings, weigh)
    return kept, values | {"max_new_tokens": min(settings.max_new_tokens, limit - size)}


def _own_template(model: AnyModel) -> str:
    return model.tokenizer.chat_template or "" if isinstance(model, Model) else ""


def _is_forced(chat: Messages) -> bool:
    return chat.tool_choice not in ("auto", "none")


def _opens_thinking(text: str) -> bool:
    return text.rfind(THINK) > text.rfind(END_THINK)


def _as_turn(message: Mapping[str, Any], index: int) -> Turn:
    if isinstance(message.get("content"), str) and "tool_calls" not in message:  # as thousands in a long chat are
        return cast(Turn, message)
    for part in message["content"] if isinstance(message.get("content"), list) else ():
        if part["type"] not in ("text", "refusal"):
            raise InputError(
                f"messages[{index}].content has a part of type {part['type']}, and a local model reads only text."
            )
    turn = {**message, "content": text_of(message)}
    if calls := turn.pop("tool_calls", None):  # templates take the arguments as an object
        turn["tool_calls"] = [call | {"function": _with_parsed_arguments(call["function"])} for call in calls]
    return turn


def _with_parsed_arguments(function: dict[str, Any]) -> dict[str, Any]:
    try:
        return function | {"arguments": json.loads(function["arguments"] or "{}")}
    except (TypeError, ValueError):
        return function
