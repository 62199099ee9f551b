"""`/v1/chat/completions`."""

import json
import logging
import secrets
from dataclasses import replace
from functools import partial
from typing import Any, Final

from fastapi import Request, Response

from modules.api.bodies import read_body
from modules.api.openai.requests import ChatRequest
from modules.api.openai.responses import Answer, Json, ReturnedTokens, finite
from modules.api.request_tracker import RequestTracker
from modules.conversation.chat_formats import Layout
from modules.conversation.context.characters import DEFAULT_CHARACTER, Character, card_macros, card_notes, meet
from modules.conversation.context.lore import at_depths, lore_budget, recall, surround
from modules.conversation.context.notes import with_notes
from modules.conversation.prompt import ChatPrompt, count_tokens, name_stops, write_prompt
from modules.conversation.splitting import Splitter
from modules.core.limits import LENGTH_WITHOUT_CONTEXT
from modules.core.messages import Messages, text_of
from modules.core.settings import Settings
from modules.engine.logprobs import TokenLogprob
from modules.errors import InputError
from modules.extensions import Hooks
from modules.filters.schemas import needs_check, require_fit
from modules.generation.reply import Reply
from modules.models.context_window import context_limit
from modules.models.local import AnyModel, hidden_tokens
from modules.reply_formats.reply_parser import with_opened_reasoning
from modules.reply_formats.tool_call_parser import Call
from modules.storage.content import Content
from modules.storage.library.card_files import load_card
from modules.storage.library.card_lore import card_lorebooks
from modules.text_generation import Generation, generate_reply
from modules.workspace.workspace import Workspace

logger = logging.getLogger(__name__)

# transformers would take these as its own arguments, and not pass them to the template.
_RESERVED: Final = frozenset(
    """chat_template conversation tokenize tools add_generation_prompt continue_final_message padding truncation
    max_length return_tensors return_dict return_assistant_tokens_mask tokenizer_kwargs sanitize_control_tokens
    messages""".split()  # noqa: SIM905
)


async def complete_chat(request: Request, workspace: Workspace, tracker: RequestTracker) -> Response:
    body = await read_body(request, ChatRequest)
    settings = _settings(body, workspace)
    answers = []

    def begin(model: AnyModel) -> Generation:
        written, hooks = prepare(model, body, workspace)
        generation = generate_reply(
            model, written.prompt, extensions=hooks, filters=written.filters, **written.settings
        )
        tools = [] if body.tool_choice == "none" else [tool.model_dump() for tool in body.tools]

        def choice(_: int) -> _Choice:
            so_far = with_opened_reasoning(written.settings["reply_so_far"], written.is_thinking)
            splitter = Splitter(written.settings["reply_format"], tools, so_far, keeps_space=body.continue_)
            return _Choice(splitter, ReturnedTokens(hidden_tokens(model, settings)) if body.logprobs else None, body)

        extras = {"dropped_messages": written.dropped_messages} if written.dropped_messages else {}
        answers.append(Answer(body, "chat.completion", model.name, choice, settings.n, extras))
        return generation

    exchange = await tracker.start(request, begin, settings.n)
    return await answers[0].send(exchange)


def _settings(body: ChatRequest, workspace: Workspace, context_size: int | None = None) -> Settings:
    length = context_size or LENGTH_WITHOUT_CONTEXT
    return body.settings(workspace.content, length, logprobs=body.top_logprobs if body.logprobs else None)


def prepare(model: AnyModel, body: ChatRequest, workspace: Workspace) -> tuple[ChatPrompt, Hooks]:
    settings = _settings(body, workspace, model.context_size)
    character, notes = Character(DEFAULT_CHARACTER, body.name1 or "User"), list[tuple[int, str]]()
    if body.character:
        character, notes = _meet(model, body, settings, workspace.content)
    layout = Layout(character.user, character.name)
    hooks = Hooks.in_chat(
        workspace.extensions, settings, character.user, character.name, character.context, character.greeting
    )
    settings = hooks.modify_state().adding_stops(*name_stops(layout))

    messages = [message.model_dump(exclude_none=True) for message in body.messages]
    messages = [message | {"role": "system"} if message["role"] == "developer" else message for message in messages]
    if body.continue_ and messages[-1]["role"] != "assistant":
        raise InputError("continue_ needs the last message to be the assistant's.")
    for index, message in enumerate(messages):
        if "content" not in message and message["role"] != "assistant":
            raise InputError(f"messages[{index}].content: Field required.")
    if messages[-1]["role"] == "user" and hooks.having("input_modifier"):
        messages[-1]["content"] = _modified(messages[-1], hooks)
    first = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
    if character.greeting and not (messages[first:] and messages[first]["role"] == "assistant"):
        messages.insert(first, {"role": "assistant", "content": character.greeting})
    begun = [messages.pop()] if body.continue_ else []
    if begun:
        settings = settings.going_on(text_of(begun[0]))
    messages = [*with_notes(messages, str(hooks.state["context"]), notes), *begun]
    return write_prompt(model, _as_messages(body, messages), settings, layout), hooks


def _modified(message: Json, hooks: Hooks) -> str | list[Json]:
    """A modifier runs once, on all of the message's text, which takes the place of its first text part."""
    text, parts = hooks.modify_input(text_of(message)), message["content"]
    if isinstance(parts, str):
        return text
    others = [part for part in parts if part["type"] != "text"]
    place = next((index for index, part in enumerate(parts) if part["type"] == "text"), len(parts))
    return [*others[:place], {"type": "text", "text": text}, *others[place:]]


def _meet(
    model: AnyModel, body: ChatRequest, settings: Settings, content: Content
) -> tuple[Character, list[tuple[int, str]]]:
    """The character with the lore that the messages call up, and the notes that stand among the messages."""
    card, problems = load_card(content.find("character", body.character)), list[str]()
    macros, books = card_macros(card, body.name1), card_lorebooks(content, card, problems)
    for problem in problems:
        logger.warning("%s: %s", body.character, problem)
    texts = [text_of(message.model_dump()) for message in body.messages] if any(b.entries for b in books) else []
    lore, _ = recall(books, texts, macros, partial(count_tokens, model), lore_budget(context_limit(model, settings)))
    character = meet(card, macros)
    notes = [*at_depths(lore), *card_notes(card, macros)]
    return replace(character, description=surround(character.description, lore)), notes


def _as_messages(body: ChatRequest, messages: list[Json]) -> Messages:
    if reserved := _RESERVED & body.chat_template_kwargs.keys():
        raise InputError(f"chat_template_kwargs cannot set {min(reserved)}.")
    thinking = False if body.reasoning_effort == "none" else body.enable_thinking
    choice = body.tool_choice
    return Messages(
        messages,
        tools=[tool.model_dump(exclude_none=True) for tool in body.tools],
        tool_choice=choice if isinstance(choice, str) else choice.model_dump(exclude_none=True),
        parallel_tool_calls=body.parallel_tool_calls,
        continues=body.continue_,
        template_options=body.chat_template_kwargs | ({} if thinking is None else {"enable_thinking": thinking}),
        reasoning_effort=body.reasoning_effort,
        thinking_budget=None if body.thinking_budget == -1 else body.thinking_budget,
    )


class _Choice:
    def __init__(self, splitter: Splitter, tokens: ReturnedTokens | None, body: ChatRequest) -> None:
        self._splitter, self._tokens = splitter, tokens
        self._most_calls = None if body.parallel_tool_calls else 1
        self._strict = {
            function.name: function.parameters
            for function in (tool.function for tool in body.tools)
            if function.strict and function.parameters and body.tool_choice != "auto"
        }
        self._role: Json = {"role": "assistant", "content": ""}

    def delta(self, reply: Reply) -> Json | None:
        parts = self._splitter.add(reply.delta, finished=bool(reply.finish_reason))
        for name, arguments in parts.calls:
            if needs_check(schema := self._strict.get(name, {})):
                require_fit(arguments, schema, f"The call of {name}")
        calls = [_tool_call(index, call) for index, call in enumerate(parts.calls[: self._most_calls])]
        said = {"content": parts.answer, "reasoning_content": parts.reasoning, "tool_calls": calls}
        delta, self._role = self._role | {name: value for name, value in said.items() if value}, {}
        entries = self._tokens.take(reply) if self._tokens else []
        if not (delta or entries or reply.finish_reason):
            return None
        logprobs = self._tokens and {"content": [_logprob(entry, entry.top) for entry in entries], "refusal": None}
        ending = {"finish_reason": "tool_calls"} if calls and reply.finish_reason == "stop" else {}
        return {"delta": delta, "logprobs": logprobs} | ending

    def whole(self, final: Json) -> Json:
        message = final.pop("delta") | {"refusal": None}
        for call in message.get("tool_calls", ()):
            del call["index"]
            message["content"] = message["content"] or None
        return final | {"message": message}


def _tool_call(index: int, call: Call) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    # Mistral's templates take only ids of nine letters and digits.
    return {"index": index, "id": secrets.token_hex(5)[:9], "type": "function", "function": function}


def _logprob(entry: TokenLogprob, top: Any = None) -> Json:
    alternatives = {} if top is None else {"top_logprobs": [_logprob(each) for each in top]}
    return {"token": entry.text, "logprob": finite(entry.logprob), "bytes": list(entry.piece)} | alternatives
