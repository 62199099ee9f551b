"""Convert messages from and to OpenAI's JSON, which clients, remote servers, chat templates and receipts all use."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from typing import Any, Final, get_args

from modules.core.messages import Chat, Image, Message, OtherPart, Part, Reasoning, Role, Text, ToolCall, ToolResult
from modules.errors import InputError

_OWN_FIELDS: Final = frozenset({"role", "content", "reasoning_content", "tool_calls", "tool_call_id"})


def from_openai(messages: Iterable[Mapping[str, Any] | Message]) -> list[Message]:
    """Convert messages.

    Raise InputError, with its place, for a malformed message. Those that are typed already pass as they are.
    """
    converted = []
    for index, given in enumerate(messages):
        try:
            converted.append(given if isinstance(given, Message) else _message(given))
        except InputError as error:
            raise InputError(f"messages[{index}].{error}") from None
        except (AttributeError, KeyError, TypeError):
            raise InputError(
                f"messages[{index}] should be a message, such as {{'role': 'user', 'content': 'Hi'}}."
            ) from None
    return converted


def to_openai(message: Message) -> dict[str, Any]:
    converted: dict[str, Any] = {"role": message.role, **(message.extra or {})}
    if any(isinstance(part, Image | OtherPart) for part in message.parts):
        converted["content"] = list(_content_parts(message))
    elif (text := message.prompt_text) or not message.tool_calls:
        converted["content"] = text
    if reasoning := message.reasoning:
        converted["reasoning_content"] = reasoning
    if calls := message.tool_calls:
        converted["tool_calls"] = list(map(call_to_openai, calls))
    if call_id := next((part.call_id for part in message.parts if isinstance(part, ToolResult)), None):
        converted["tool_call_id"] = call_id
    return converted


def call_to_openai(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return ({"id": call.id} if call.id else {}) | {"type": "function", "function": function}


def chat_to_json(chat: Chat) -> dict[str, Any]:
    return {field.name: getattr(chat, field.name) for field in fields(chat)} | {
        "messages": list(map(to_openai, chat.messages))
    }


def chat_from_json(values: Mapping[str, Any]) -> Chat:
    return Chat(**{**values, "messages": from_openai(values["messages"])})


def _message(given: Mapping[str, Any]) -> Message:
    role: Role = "system" if given["role"] == "developer" else given["role"]
    content = given.get("content")
    if role not in get_args(Role):
        raise InputError(f"role should be one of {', '.join(get_args(Role))}, not {role!r}.")
    if content is None and role != "assistant":
        raise InputError("content: Field required.")
    parts: list[Part] = [Text(content)] if isinstance(content, str) else list(map(_part, content or ()))
    if role == "tool":
        result = ToolResult(call_id=given.get("tool_call_id") or "", text=Message(role, tuple(parts)).text)
        parts = [result, *(part for part in parts if not isinstance(part, Text))]
    if reasoning := given.get("reasoning_content"):
        parts.insert(0, Reasoning(str(reasoning)))
    parts += map(_call, given.get("tool_calls") or ())
    return Message(role, tuple(parts), extra={key: given[key] for key in given if key not in _OWN_FIELDS} or None)


def _part(given: Mapping[str, Any]) -> Part:
    if given["type"] in ("text", "refusal"):
        return Text(str(given.get("text") or given.get("refusal") or ""))
    image = given.get("image_url") if given["type"] == "image_url" else None
    if isinstance(image, dict) and isinstance(image.get("url"), str):
        return Image(url=image["url"], detail=image.get("detail"))
    return OtherPart(given)


def _call(given: Mapping[str, Any]) -> ToolCall:
    arguments = given["function"].get("arguments") or "{}"
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return ToolCall(id=given.get("id") or "", name=given["function"]["name"], arguments=text)


def _content_parts(message: Message) -> Iterator[Mapping[str, Any]]:
    if files := message.attachments:
        yield {"type": "text", "text": Message(message.role, tuple(files)).prompt_text}
    for part in message.parts:
        if isinstance(part, Text | ToolResult):
            yield {"type": "text", "text": part.text}
        elif isinstance(part, Image):
            yield {
                "type": "image_url",
                "image_url": {"url": part.url} | ({"detail": part.detail} if part.detail else {}),
            }
        elif isinstance(part, OtherPart):
            yield part.fields
