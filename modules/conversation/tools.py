"""Make a model call tools: grammars and schemas that force a call, and a lesson where its template has none."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Final

from modules.core.messages import Chat, Message, Tools
from modules.errors import InputError
from modules.filters.grammars import JSON_OPTIONS
from modules.filters.schemas import enforceable, nested
from modules.reply_formats.hermes import CALL, END_CALL, HERMES
from modules.reply_formats.registry import CALL_FORMATS

_MOST_FORCED_CALLS: Final = 8  # a small model would go on for ever
_INSTRUCTIONS: Final = f"""You can call these tools:
{{tools}}

To call one, answer with only this, and wait for the result:
{CALL}
{{{{"name": "NAME", "arguments": {{{{"PARAMETER": VALUE}}}}}}}}
{END_CALL}"""


def call_grammar(format_name: str, chat: Chat) -> str:
    """Return a Lark grammar for a call of the chosen tool, or for calls of any."""
    form, functions = CALL_FORMATS[format_name], forced_functions(chat)
    several = form.separator is not None and chat.parallel_tool_calls and isinstance(chat.tool_choice, str)
    more = f" ({json.dumps(form.separator)} call){{0,{_MOST_FORCED_CALLS - 1}}}" if several else ""
    rules = [f"start: {json.dumps(form.prefix)} call{more} {json.dumps(form.suffix)}"]
    rules.append("call: " + " | ".join(f"call{index}" for index in range(len(functions))))
    for index, function in enumerate(functions):
        before, after = map(json.dumps, form.around(function["name"]))
        schema = enforceable(_arguments_schema(function)) | {"x-guidance": JSON_OPTIONS}
        rules += [f"call{index}: {before} arguments{index} {after}", f"arguments{index}: %json {json.dumps(schema)}"]
    return "\n".join(rules)


def forced_functions(chat: Chat) -> list[Any]:
    chosen = None if isinstance(chat.tool_choice, str) else chat.tool_choice["function"]["name"]
    if not (functions := [tool["function"] for tool in chat.tools if chosen in (None, tool["function"]["name"])]):
        raise InputError(f"tool_choice asks for {chosen or 'a tool'}, which is not among the tools.")
    return functions


def call_schema(chat: Chat, answer: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return a schema for one call in bare JSON, or else for an `answer`, for a server that takes only schemas."""
    options: list[dict[str, Any]] = []
    definitions: dict[str, Any] = {}
    for index, function in enumerate(forced_functions(chat)):
        definitions[f"tool{index}"] = _arguments_schema(function)
        properties = {"name": {"const": function["name"]}, "arguments": {"$ref": f"#/$defs/tool{index}"}}
        options.append(
            {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        )
    if answer is not None:
        definitions["answer"] = answer
        options.append({"$ref": "#/$defs/answer"})
    return {"anyOf": options, "$defs": nested(definitions)}


def _arguments_schema(function: Mapping[str, Any]) -> dict[str, Any]:
    schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
    return {"additionalProperties": False} | schema if "properties" in schema else schema


def in_plain_text(messages: Sequence[Message], tools: Tools) -> list[Message]:
    """Write tools, calls and results as ordinary messages, in Hermes's format."""
    plain = list(map(_plain_message, messages))
    if not tools:
        return plain
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    system = [plain.pop(0).text] if plain and plain[0].role == "system" else []
    return [Message.of("system", "\n\n".join([*system, _INSTRUCTIONS.format(tools=listing)])), *plain]


def _plain_message(message: Message) -> Message:
    if message.role == "tool":
        return Message.of("user", f"<tool_response>\n{message.text}\n</tool_response>")
    calls = [call.arguments.join(HERMES.around(call.name)) for call in message.tool_calls]
    return Message.of(message.role, "\n".join(filter(None, [message.text, *calls]))) if calls else message
