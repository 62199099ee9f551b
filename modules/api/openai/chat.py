"""`/v1/chat/completions`: translate a request for the chat service, and its events into chunks."""

import logging
from typing import Any, Final

from fastapi import Request, Response

from modules.api.bodies import read_body
from modules.api.openai.requests import ChatRequest
from modules.api.openai.responses import Answer, Json, ReturnedTokens, finite
from modules.api.request_tracker import RequestTracker
from modules.conversation.context.characters import Character, card_macros
from modules.conversation.context.chat_context import ChatContext
from modules.conversation.service import ChatTurn
from modules.core.events import CallArguments, CallStart, Done, ReasoningDelta, TextDelta
from modules.core.limits import LENGTH_WITHOUT_CONTEXT
from modules.core.messages import Chat, Message
from modules.core.openai_messages import from_openai
from modules.core.settings import Settings
from modules.engine.logprobs import TokenLogprob
from modules.errors import InputError
from modules.generation.loop import Generation
from modules.generation.reply import Reply
from modules.models.model import Model
from modules.storage.content import Content
from modules.storage.library.card_files import load_card
from modules.storage.library.card_lore import card_lorebooks
from modules.storage.library.cards import DEFAULT_CHARACTER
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

    def begin(model: Model) -> Generation:
        turn = chat_turn(model, body, workspace)
        prompt = turn.build_prompt()
        generation = turn.start(prompt)

        def choice(_: int) -> _Choice:
            return _Choice(ReturnedTokens(model.hidden_tokens(settings)) if body.logprobs else None)

        extras = {"dropped_messages": prompt.dropped_messages} if prompt.dropped_messages else {}
        answers.append(Answer(body, "chat.completion", model.name, choice, settings.n, extras))
        return generation

    stream = await tracker.start(request, begin, settings.n)
    return await answers[0].send(stream)


def _settings(body: ChatRequest, workspace: Workspace, context_size: int | None = None) -> Settings:
    length = context_size or LENGTH_WITHOUT_CONTEXT
    return body.settings(workspace.content, length, logprobs=body.top_logprobs if body.logprobs else None)


def chat_turn(model: Model, body: ChatRequest, workspace: Workspace) -> ChatTurn:
    context = _context(body, workspace.content)
    messages = from_openai(message.model_dump(exclude_none=True) for message in body.messages)
    first = next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))
    if (greeting := context.character.greeting) and not (messages[first:] and messages[first].role == "assistant"):
        messages.insert(first, Message.of("assistant", greeting))
    settings = _settings(body, workspace, model.context_size)
    turn = ChatTurn(model, _as_chat(body, messages), settings, context, workspace.extensions)
    turn.modify_input()
    return turn


def _context(body: ChatRequest, content: Content) -> ChatContext:
    if not body.character:
        return ChatContext(character=Character(DEFAULT_CHARACTER, body.name1 or "User"))
    card, problems = load_card(content.find("character", body.character)), list[str]()
    books = card_lorebooks(content, card, problems)
    for problem in problems:
        logger.warning("%s: %s", body.character, problem)
    return ChatContext.of_card(card, card_macros(card, body.name1), books)


def _as_chat(body: ChatRequest, messages: list[Message]) -> Chat:
    if reserved := _RESERVED & body.chat_template_kwargs.keys():
        raise InputError(f"chat_template_kwargs cannot set {min(reserved)}.")
    thinking = False if body.reasoning_effort == "none" else body.enable_thinking
    choice = body.tool_choice
    return Chat(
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
    def __init__(self, tokens: ReturnedTokens | None) -> None:
        self._tokens = tokens
        self._role: Json = {"role": "assistant", "content": ""}

    def delta(self, reply: Reply) -> Json | None:
        delta, self._role, ending = self._role, {}, {}
        for event in reply.events:
            match event:
                case ReasoningDelta(text) | TextDelta(text):
                    key = "content" if isinstance(event, TextDelta) else "reasoning_content"
                    delta[key] = delta.get(key, "") + text
                case CallStart(index, id, name):
                    call = {"index": index, "id": id, "type": "function", "function": {"name": name, "arguments": ""}}
                    delta.setdefault("tool_calls", []).append(call)
                case CallArguments(_, text):  # a call comes whole, so its start is in this same chunk
                    delta["tool_calls"][-1]["function"]["arguments"] += text
                case Done("stop", has_calls=True):
                    ending = {"finish_reason": "tool_calls"}
        entries = self._tokens.take(reply) if self._tokens else []
        if not (delta or entries or reply.finish_reason):
            return None
        logprobs = self._tokens and {"content": [_logprob(entry, entry.top) for entry in entries], "refusal": None}
        return {"delta": delta, "logprobs": logprobs} | ending

    def whole(self, final: Json) -> Json:
        message = final.pop("delta") | {"refusal": None}
        for call in message.get("tool_calls", ()):
            del call["index"]
            message["content"] = message["content"] or None
        return final | {"message": message}


def _logprob(entry: TokenLogprob, top: Any = None) -> Json:
    alternatives = {} if top is None else {"top_logprobs": [_logprob(each) for each in top]}
    return {"token": entry.text, "logprob": finite(entry.logprob), "bytes": list(entry.piece)} | alternatives
