"""How models call tools: each format's grammar, and teaching a model whose template knows no tools."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Final

from modules.conversation.chat_formats import Turn
from modules.core.messages import CALL, END_CALL, Messages, Tools
from modules.errors import InputError
from modules.filters.grammars import JSON_OPTIONS
from modules.filters.schemas import enforceable, nested
from modules.reply_formats.reply_parser import ReplyFormat

_MOST_FORCED_CALLS: Final = 8  # a small model would go on for ever
_INSTRUCTIONS: Final = f"""You can call these tools:
{{tools}}

To call one, answer with only this, and wait for the result:
{CALL}
{{{{"name": "NAME", "arguments": {{{{"PARAMETER": VALUE}}}}}}}}
{END_CALL}"""


@dataclass(frozen=True)
class CallFormat:
    name: ReplyFormat
    around: Callable[[str], tuple[str, str]]
    """The texts before and after the arguments, for a tool's name."""
    separator: str | None = "\n"
    """Between calls. None if the model makes one at a time."""
    closing: str = ""
    opening: str = ""

    def grammar(self, chat: Messages) -> str:
        """In Lark: a call of the chosen tool, or calls of any."""
        functions = forced_functions(chat)
        several = self.separator is not None and chat.parallel_tool_calls and isinstance(chat.tool_choice, str)
        more = f" ({json.dumps(self.separator)} call){{0,{_MOST_FORCED_CALLS - 1}}}" if several else ""
        rules = [f"start: {json.dumps(self.opening)} call{more} {json.dumps(self.closing)}"]
        rules.append("call: " + " | ".join(f"call{index}" for index in range(len(functions))))
        for index, function in enumerate(functions):
            before, after = map(json.dumps, self.around(function["name"]))
            schema = enforceable(_arguments_schema(function)) | {"x-guidance": JSON_OPTIONS}
            rules += [
                f"call{index}: {before} arguments{index} {after}",
                f"arguments{index}: %json {json.dumps(schema)}",
            ]
        return "\n".join(rules)


def forced_functions(chat: Messages) -> list[Any]:
    chosen = None if isinstance(chat.tool_choice, str) else chat.tool_choice["function"]["name"]
    if not (functions := [tool["function"] for tool in chat.tools if chosen in (None, tool["function"]["name"])]):
        raise InputError(f"tool_choice asks for {chosen or 'a tool'}, which is not among the tools.")
    return functions


def call_schema(chat: Messages, answer: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """One call in the BARE format, or else an `answer` of that schema, for a server that takes schemas."""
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


def _object_start(name: str, key: str = "arguments") -> str:
    return f'{{"name": {json.dumps(name)}, "{key}": '


PLAIN: Final = CallFormat("hermes", lambda name: (f"{CALL}\n{_object_start(name)}", f"}}\n{END_CALL}"))
BARE: Final = CallFormat("llama", lambda name: (_object_start(name), "}"), separator=None)
_LLAMA: Final = CallFormat("llama", lambda name: (_object_start(name, "parameters"), "}"), separator=None)
_MISTRAL: Final = CallFormat("mistral", lambda name: (f"[TOOL_CALLS]{name}[ARGS]", ""), separator="")
_MISTRAL_LIST: Final = CallFormat("mistral", lambda name: (_object_start(name), "}"), ", ", "]", "[TOOL_CALLS] [")


def call_format(template: str) -> CallFormat | None:
    """The format that a chat template teaches, if it has one that we can read."""
    signs = {CALL: PLAIN, "[ARGS]": _MISTRAL, "[TOOL_CALLS]": _MISTRAL_LIST, '"parameters"': _LLAMA}
    knows_tools = "tools" in template and "tool_calls" in template and "<arg_key>" not in template  # GLM's own
    return next((calls for sign, calls in signs.items() if knows_tools and sign in template), None)


def in_plain_text(turns: list[Turn], tools: Tools) -> list[Turn]:
    """Tools, calls and results as ordinary messages, in the PLAIN format."""
    plain = [_plain_turn(turn) for turn in turns]
    if not tools:
        return plain
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    system = [plain.pop(0)["content"]] if plain and plain[0]["role"] == "system" else []
    return [{"role": "system", "content": "\n\n".join([*system, _INSTRUCTIONS.format(tools=listing)])}, *plain]


def _plain_turn(turn: Turn) -> Turn:
    if turn["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"}
    functions = (call["function"] for call in turn.get("tool_calls", ()))
    calls = [
        json.dumps(function["arguments"], ensure_ascii=False).join(PLAIN.around(function["name"]))
        for function in functions
    ]
    return {"role": turn["role"], "content": "\n".join(filter(None, [turn["content"], *calls]))} if calls else turn
