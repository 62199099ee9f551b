"""Build the prompt for a chat: apply its template, teach or force tool calls, and fit it into the context."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final

from modules.conversation.chat_formats import ChatFormat, Layout, Rendered, chat_format
from modules.conversation.fitting import fit_chat
from modules.conversation.thinking_budget import ThinkingBudget
from modules.conversation.tools import call_grammar, call_schema, forced_functions, in_plain_text
from modules.core.messages import END_THINK, THINK, Chat, Image, Message, OtherPart, Prompt
from modules.core.settings import Settings
from modules.errors import ContextError, InputError
from modules.filters import Filter
from modules.models.context_window import context_limit, require_chance_to_fit, require_text, with_bos
from modules.models.model import Model
from modules.reply_formats.registry import taught_by
from modules.reply_formats.reply_parser import with_opened_reasoning

_BUDGETS: Final = {"minimal": 128, "low": 512, "medium": 2048}  # tokens, for a template that knows no reasoning_effort
_AS_USER: Final = "Write the next message of this chat as {user} would. Give only that message."


@dataclass(frozen=True)
class ChatPrompt:
    prompt: Prompt
    settings: Settings
    """With the template's stops, the reply format, and the room that the prompt leaves."""
    filters: Sequence[Filter] = ()
    dropped_messages: int = 0
    is_thinking: bool = False
    """Whether the reply begins inside its reasoning."""
    is_for_user: bool = False

    @property
    def so_far(self) -> str:
        """The raw text that the reply goes on from."""
        return with_opened_reasoning(self.settings.reply_so_far, self.is_thinking)


def build_prompt(model: Model, chat: Chat, settings: Settings, layout: Layout, drop: bool = False) -> ChatPrompt:
    """Build the prompt, the settings and the filters for a chat's next reply.

    Old turns are dropped only with `drop` or a `truncation_length`.
    """
    limit = context_limit(model, settings) if drop or settings.truncation_length else None
    staying = [*(each for each in chat.messages[:-1] if each.role == "system" or not limit), *chat.messages[-1:]]
    said = (each.prompt_text.rpartition(END_THINK)[2] for each in staying)  # templates leave old reasoning out
    require_chance_to_fit(model, "".join(said), limit or model.context_size)
    if chat.forces_call:  # the call is then the whole answer, and nothing else may shape or cut it
        forced_functions(chat)
        settings = settings.without("stop", "stopping_strings", "custom_stopping_strings", *settings.constraints)
    if (form := chat_format(model, layout)) is None:
        return _for_server(model, chat, settings, layout, limit)
    _require_only_text(chat)
    if native := taught_by(_own_template(model)):
        try:
            return _as_text(model, chat, settings, layout, form, limit, native)
        except InputError as error:  # some templates refuse other servers' call ids, or two calls in a turn
            if isinstance(error, ContextError):
                raise
    return _as_text(model, chat, settings, layout, form, limit, None)


def _for_server(model: Model, chat: Chat, settings: Settings, layout: Layout, limit: int | None) -> ChatPrompt:
    """Return the prompt for a model whose server applies the template."""
    turns, can = list(chat.messages), model.capabilities
    opening = turns.pop().raw_text if chat.continues else ""
    asks_as_user = layout.for_user and layout.style == "instruct"
    last = [Message.of("user", _AS_USER.format(user=layout.user))] if asks_as_user else []
    last += [Message.of("assistant", opening)] if opening else []  # an empty opening means a new turn
    kept, changes = _fit(model, turns, lambda some: Chat([*layout.arrange(some), *last]), limit, settings)
    sent = replace(chat, messages=[*layout.arrange(kept), *last], continues=bool(opening))
    changes["reply_format"] = "hermes" if chat.offered_tools else "chat"
    answer = settings.json_schema if chat.offered_tools else None
    needs_help = not can.forced_calls if chat.forces_call else answer is not None and not can.calls_with_schema
    if needs_help or (chat.tools and not can.tools):
        sent = replace(sent, messages=in_plain_text(sent.messages, chat.offered_tools), tools=(), tool_choice="auto")
        if chat.forces_call or answer is not None:
            changes |= {"json_schema": call_schema(chat, answer), "reply_format": "bare_json"}
    return ChatPrompt(
        prompt=sent,
        settings=settings.changed(changes),
        dropped_messages=len(turns) - len(kept),
        is_thinking=_opens_thinking(opening),
        is_for_user=layout.for_user,
    )


def _as_text(
    model: Model,
    chat: Chat,
    settings: Settings,
    layout: Layout,
    form: ChatFormat,
    limit: int | None,
    native: str | None,
) -> ChatPrompt:
    """Render the prompt here.

    `native` names the format of calls that the template teaches. Without one, we teach Hermes's.
    """
    turns, tools = list(chat.messages), chat.offered_tools
    opening = turns.pop().raw_text if chat.continues else ""
    options = dict(chat.template_options) | (
        {"reasoning_effort": chat.reasoning_effort} if chat.reasoning_effort else {}
    )
    if form.can_think and options.get("enable_thinking") and not opening:
        opening = f"{THINK}\n"
    if native and tools:
        options["tools"] = list(tools)
    rendered: dict[int, Rendered] = {}  # by how many turns are kept

    def render(kept: list[Message]) -> Rendered:
        if len(kept) not in rendered:
            require_text("".join([*(turn.prompt_text for turn in kept), opening]))
            prompt = form.render(layout.arrange(kept if native else in_plain_text(kept, tools)), opening, options)
            if model.vocabulary:
                tokenizer = model.vocabulary.tokenizer
                prompt = with_bos(tokenizer, tokenizer.encode(prompt) if isinstance(prompt, str) else prompt, settings)
            rendered[len(kept)] = prompt
        return rendered[len(kept)]

    kept, changes = _fit(model, turns, render, limit, settings)
    is_thinking, calls = model.ends_in_thinking(render(kept)) or _opens_thinking(opening), native or "hermes"
    changes["reply_format"] = calls if tools else "chat"
    if chat.forces_call:
        changes["grammar_string"] = call_grammar(calls, chat)
    elif tools and settings.constraints:
        changes["tool_grammar"] = call_grammar(calls, chat)
    budget = chat.thinking_budget
    if budget is None and "reasoning_effort" not in _own_template(model):
        budget = _BUDGETS.get(chat.reasoning_effort or "")
    if model.capabilities.filters and is_thinking and not settings.constraint_trigger:
        changes["constraint_trigger"] = END_THINK
    return ChatPrompt(
        prompt=render(kept),
        settings=settings.adding_stops(*form.stops()).changed(changes),
        filters=[ThinkingBudget(budget, is_thinking)] if model.capabilities.filters and budget is not None else [],
        dropped_messages=len(turns) - len(kept),
        is_thinking=is_thinking,
        is_for_user=layout.for_user,
    )


def _fit(
    model: Model, turns: list[Message], render: Callable[[list[Message]], Prompt], limit: int | None, settings: Settings
) -> tuple[list[Message], dict[str, Any]]:
    """Return the turns that stay, and the changes to the settings for the room that they leave."""
    if not limit:
        return turns, {"truncation_length": 0}
    weigh = model.count_text if model.capabilities.exact_counts else None
    kept, size = fit_chat(turns, lambda some: model.count_tokens(render(some)), limit, settings, weigh)
    return kept, {"truncation_length": 0, "max_new_tokens": min(settings.max_new_tokens, limit - size)}


def _own_template(model: Model) -> str:
    return (model.vocabulary and model.vocabulary.tokenizer.chat_template) or ""


def _opens_thinking(text: str) -> bool:
    return text.rfind(THINK) > text.rfind(END_THINK)


def _require_only_text(chat: Chat) -> None:
    for index, message in enumerate(chat.messages):
        for part in message.parts:
            if isinstance(part, Image | OtherPart):
                kind = "image_url" if isinstance(part, Image) else part.fields["type"]
                raise InputError(
                    f"messages[{index}].content has a part of type {kind}, and a local model reads only text."
                )
