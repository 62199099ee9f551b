"""`/v1/chat/completions`."""

import json
import secrets
from dataclasses import replace
from functools import partial
from typing import Any, Final

from fastapi import Request, Response

from modules.api.bodies import read_body
from modules.api.openai.requests import ChatRequest
from modules.api.openai.responses import Answer, Json, ReturnedTokens, finite
from modules.api.traffic import Traffic
from modules.chat.formats import Layout
from modules.chat.prompt import ChatPrompt, count_tokens, write_prompt
from modules.chat.splitting import Splitter
from modules.chat.tools import Call
from modules.content import Content
from modules.context import context_limit
from modules.engine.logprobs import TokenLogprob
from modules.errors import InputError
from modules.extensions import Hooks
from modules.library.card_files import load_card
from modules.library.characters import Character, card_macros, meet
from modules.library.lore import at_depths, lore_budget, recall, surround
from modules.library.lorebooks import Entry, parse_lorebook
from modules.messages import Messages, text_of
from modules.model import AnyModel, hidden_tokens
from modules.reply import Reply
from modules.settings import Settings
from modules.text_generation import Generation, generate_reply
from modules.workspace import Workspace

_LENGTH_WITHOUT_CONTEXT: Final = 8192
# transformers would take these as its own arguments, and not pass them to the template.
_RESERVED: Final = frozenset(
    """chat_template conversation tokenize tools add_generation_prompt continue_final_message padding truncation
    max_length return_tensors return_dict return_assistant_tokens_mask tokenizer_kwargs sanitize_control_tokens
    messages""".split()  # noqa: SIM905
)


async def complete_chat(request: Request, workspace: Workspace, traffic: Traffic) -> Response:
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
            splitter = Splitter(written.is_thinking, written.calls.marker, tools, keep_leading_space=body.continue_)
            return _Choice(splitter, ReturnedTokens(hidden_tokens(model, settings)) if body.logprobs else None, body)

        extras = {"dropped_messages": written.dropped_messages} if written.dropped_messages else {}
        answers.append(Answer(body, "chat.completion", model.name, choice, settings.n, extras))
        return generation

    exchange = await traffic.start(request, begin, settings.n)
    return await answers[0].send(exchange)


def _settings(body: ChatRequest, workspace: Workspace, context_size: int | None = None) -> Settings:
    length = context_size or _LENGTH_WITHOUT_CONTEXT
    return body.settings(workspace.content, length, logprobs=body.top_logprobs if body.logprobs else None)


def prepare(model: AnyModel, body: ChatRequest, workspace: Workspace) -> tuple[ChatPrompt, Hooks]:
    settings = _settings(body, workspace, model.context_size)
    character, lore = Character("Assistant", body.name1 or "User"), list[Entry]()
    if body.character:
        character, lore = _meet(model, body, settings, workspace.content)
        settings = settings.adding_stops(f"\n{character.user}:", f"\n{character.name}:")
    hooks = Hooks.in_chat(
        workspace.extensions, settings, character.user, character.name, character.context, character.greeting
    )
    settings = hooks.modify_state()

    messages = [message.model_dump(exclude_none=True) for message in body.messages]
    messages = [message | {"role": "system"} if message["role"] == "developer" else message for message in messages]
    if body.continue_ and messages[-1]["role"] != "assistant":
        raise InputError("continue_ needs the last message to be the assistant's.")
    if body.continue_:
        settings = settings.going_on(text_of(messages[-1]))
    for index, message in enumerate(messages):
        if "content" not in message and message["role"] != "assistant":
            raise InputError(f"messages[{index}].content: Field required.")
    if messages[-1]["role"] == "user" and isinstance(text := messages[-1].get("content"), str):
        messages[-1]["content"] = hooks.modify_input(text)
    first = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
    if character.greeting and not (messages[first:] and messages[first]["role"] == "assistant"):
        messages.insert(first, {"role": "assistant", "content": character.greeting})
    places = [(max(len(messages) - max(depth, body.continue_), 0), text) for depth, text in at_depths(lore)]
    for place, text in sorted(places, key=lambda pair: pair[0])[::-1]:
        messages.insert(place, {"role": "system", "content": text})
    if context := str(hooks.state["context"]):
        messages.insert(0, {"role": "system", "content": context})
    return write_prompt(model, _as_messages(body, messages), settings, Layout(character.user, character.name)), hooks


def _meet(model: AnyModel, body: ChatRequest, settings: Settings, content: Content) -> tuple[Character, list[Entry]]:
    """With what the messages call up of the card's lorebook."""
    card = load_card(path := content.find("character", body.character))
    macros, book = card_macros(card, body.name1), parse_lorebook(card.data.get("character_book"), path.name)
    texts = [text_of(message.model_dump()) for message in body.messages] if book.entries else []
    lore = recall([book], texts, macros, partial(count_tokens, model), lore_budget(context_limit(model, settings)))
    character = meet(card, macros)
    return replace(character, description=surround(character.description, lore)), lore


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
        thinking_budget=body.thinking_budget,
    )


class _Choice:
    def __init__(self, splitter: Splitter, tokens: ReturnedTokens | None, body: ChatRequest) -> None:
        self._splitter, self._tokens = splitter, tokens
        self._most_calls = None if body.parallel_tool_calls else 1
        self._role: Json = {"role": "assistant", "content": ""}

    def delta(self, reply: Reply) -> Json | None:
        parts = self._splitter.add(reply.delta, finished=bool(reply.finish_reason))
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
