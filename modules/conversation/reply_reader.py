"""Turn a chat reply's text, as it streams, into typed events and a typed message."""

import json
import secrets
from collections.abc import Iterator
from dataclasses import replace

from modules.conversation.prompt import ChatPrompt
from modules.core.events import CallArguments, CallStart, Done, Event, ReasoningDelta, TextDelta
from modules.core.messages import Chat, Message, Reasoning, Text, ToolCall
from modules.filters.schemas import needs_check, require_fit
from modules.generation.reply import Reply
from modules.reply_formats.registry import ReplyFormat
from modules.reply_formats.reply_parser import read_parts, with_opened_reasoning
from modules.reply_formats.stream_parser import StreamParser
from modules.reply_formats.tool_call_parser import ParsedCall


class ChatReader:
    """Reads one reply. In the Reply that it returns, `text` and `delta` are the answer alone."""

    def __init__(self, chat: Chat, prompt: ChatPrompt, shown: str | None) -> None:
        self._chat, self._so_far = chat, prompt.so_far
        self._shown = self._so_far if shown is None else with_opened_reasoning(shown, prompt.is_thinking)
        form = ReplyFormat.of(prompt.settings)
        self._parser = StreamParser(form, chat.offered_tools, self._so_far, chat.continues)
        self._answer, self._length = "", 0

    def __call__(self, reply: Reply) -> Reply:
        finished = reply.finish_reason is not None
        new = self._parser.add(reply.delta, finished)
        calls = list(map(self._checked, new.calls[: None if self._chat.parallel_tool_calls else 1]))
        self._answer, self._length = self._answer + new.answer, self._length + len(reply.delta)
        raw, shown = self._so_far + reply.raw_text, self._shown + reply.text
        raw_message = self._message(raw, calls, finished)
        message = raw_message if shown == raw else self._message(shown, calls, finished)
        is_revisable = self._length != len(reply.text)  # an output modifier holds the deltas back until the end
        return replace(
            reply,
            text=message.text if is_revisable else self._answer,
            delta=new.answer,
            events=tuple(_events(new.reasoning, new.answer, calls, reply)),
            message=message,
            raw_message=raw_message,
        )

    def _message(self, text: str, calls: list[ToolCall], finished: bool) -> Message:
        parts = read_parts(text.strip(), finished)
        if not self._chat.offered_tools:
            return Message("assistant", parts)
        answer = Message("assistant", read_parts(self._so_far)).text + self._answer
        return Message(
            "assistant", (*(each for each in parts if isinstance(each, Reasoning)), Text(answer.strip()), *calls)
        )

    def _checked(self, call: ParsedCall) -> ToolCall:
        """Give a call its id.

        A forced call of a strict tool must fit also the part of its schema that a grammar cannot enforce.
        """
        function = next(tool["function"] for tool in self._chat.tools if tool["function"]["name"] == call.name)
        if (
            self._chat.forces_call
            and function.get("strict")
            and needs_check(schema := function.get("parameters") or {})
        ):
            require_fit(call.arguments, schema, f"The call of {call.name}")
        # Mistral's templates take only ids of nine letters and digits.
        return ToolCall(
            id=secrets.token_hex(5)[:9], name=call.name, arguments=json.dumps(call.arguments, ensure_ascii=False)
        )


def _events(reasoning: str, answer: str, calls: list[ToolCall], reply: Reply) -> Iterator[Event]:
    if reasoning:
        yield ReasoningDelta(reasoning)
    if answer:
        yield TextDelta(answer)
    for index, call in enumerate(calls):
        yield CallStart(index=index, id=call.id, name=call.name)
        yield CallArguments(index=index, text=call.arguments)
    if reply.finish_reason:
        yield Done(finish_reason=reply.finish_reason, has_calls=bool(calls))
