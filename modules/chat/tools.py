"""How models call tools: reading a call, forcing one, and teaching a model whose template knows no tools."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

from modules.chat.formats import Turn
from modules.errors import InputError
from modules.files import as_mapping
from modules.filters.grammars import JSON_OPTIONS
from modules.messages import CALL, END_CALL, Messages

Tools = Sequence[Mapping[str, Any]]

_MOST_FORCED_CALLS: Final = 8  # a small model would go on for ever
_JSON_OPTIONS: Final = JSON_OPTIONS | {"lenient": True}  # a keyword that cannot be enforced should not stop a call
_NAMED_ARGUMENTS: Final = re.compile(r"\[TOOL_CALLS\]([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]")
_TAGGED_CALL: Final = re.compile(r"<function=([^>]+)>(.*?)</function>", re.DOTALL)
_TAGGED_ARGUMENT: Final = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_INSTRUCTIONS: Final = f"""You can call these tools:
{{tools}}

To call one, answer with only this, and wait for the result:
{CALL}
{{{{"name": "NAME", "arguments": {{{{"PARAMETER": VALUE}}}}}}}}
{END_CALL}"""


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class CallFormat:
    marker: str
    """What a call begins with."""
    around: Callable[[str], tuple[str, str]]
    """The texts before and after the arguments, for a tool's name."""
    separator: str | None = "\n"
    """Between calls. None if the model makes one at a time."""
    closing: str = ""
    opening: str = ""

    def grammar(self, chat: Messages) -> str:
        """In Lark: a call of the chosen tool, or calls of any."""
        functions = forced_functions(chat)
        several = self.separator is not None and chat.parallel_tool_calls and chat.tool_choice == "required"
        more = f" ({json.dumps(self.separator)} call){{0,{_MOST_FORCED_CALLS - 1}}}" if several else ""
        rules = [f"start: {json.dumps(self.opening)} call{more} {json.dumps(self.closing)}"]
        rules.append("call: " + " | ".join(f"call{index}" for index in range(len(functions))))
        for index, function in enumerate(functions):
            before, after = map(json.dumps, self.around(function["name"]))
            schema = _arguments_schema(function) | {"x-guidance": _JSON_OPTIONS}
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


def call_schema(chat: Messages) -> dict[str, Any]:
    """One forced call in the BARE format, for a server that takes schemas."""
    options = []
    definitions: dict[str, Any] = {}
    for function in forced_functions(chat):
        arguments = _arguments_schema(function)
        definitions |= arguments.pop("$defs", {})  # references start from the root
        properties = {"name": {"const": function["name"]}, "arguments": arguments}
        options.append(
            {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        )
    return {"anyOf": options, "$defs": definitions}


def _arguments_schema(function: Mapping[str, Any]) -> dict[str, Any]:
    schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
    return {"additionalProperties": False} | schema if "properties" in schema else schema


def _object_start(name: str, key: str = "arguments") -> str:
    return f'{{"name": {json.dumps(name)}, "{key}": '


PLAIN: Final = CallFormat(CALL, lambda name: (f"{CALL}\n{_object_start(name)}", f"}}\n{END_CALL}"))
BARE: Final = CallFormat("{", lambda name: (_object_start(name), "}"), separator=None)
_LLAMA: Final = CallFormat("{", lambda name: (_object_start(name, "parameters"), "}"), separator=None)
_MISTRAL: Final = CallFormat("[TOOL_CALLS]", lambda name: (f"[TOOL_CALLS]{name}[ARGS]", ""), separator="")
_MISTRAL_LIST: Final = CallFormat("[TOOL_CALLS]", lambda name: (_object_start(name), "}"), ", ", "]", "[TOOL_CALLS] [")


def call_format(template: str) -> CallFormat | None:
    """The format that a chat template teaches, if it has one that we can read."""
    signs = {CALL: PLAIN, "[ARGS]": _MISTRAL, "[TOOL_CALLS]": _MISTRAL_LIST, '"parameters"': _LLAMA}
    knows_tools = "tools" in template and "tool_calls" in template and "<arg_key>" not in template  # GLM's own
    return next((calls for sign, calls in signs.items() if knows_tools and sign in template), None)


def read_calls(text: str, tools: Tools) -> list[Call]:
    """The complete calls of known tools, in any of the formats."""
    functions = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
    tagged = [_tagged_call(name, body, functions.get(name, {})) for name, body in _TAGGED_CALL.findall(text)]
    return [call for call in list(_json_calls(text)) or tagged if call.name in functions]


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


def _json_calls(text: str) -> Iterator[Call]:
    names = {match.end(): match[1] for match in _NAMED_ARGUMENTS.finditer(text)}
    position = text.find("{")
    while position >= 0:
        try:
            value, end = json.JSONDecoder().raw_decode(text, position)
        except (ValueError, RecursionError):
            position = text.find("{", position + 1)
            continue
        if position in names:
            yield Call(names[position], value)
        elif isinstance(value.get("name"), str):
            arguments = value.get("arguments", value.get("parameters", {}))
            with suppress(TypeError, ValueError, RecursionError):  # some models write them as a string
                arguments = json.loads(arguments)
            if isinstance(arguments, dict):
                yield Call(value["name"], arguments)
        position = text.find("{", end)


def _tagged_call(name: str, body: str, schema: Mapping[str, Any]) -> Call:
    """Qwen's coding models write each argument as bare text, so its type comes from the schema."""
    arguments: dict[str, Any] = dict(_TAGGED_ARGUMENT.findall(body))
    for key, value in arguments.items():
        if as_mapping(as_mapping(schema.get("properties")).get(key)).get("type") != "string":
            with suppress(ValueError, RecursionError):
                arguments[key] = json.loads(value)
    return Call(name, arguments)
