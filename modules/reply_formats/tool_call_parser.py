"""Read the name and the arguments from the text of a tool call."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Final, NamedTuple

from modules.core.files import as_list, as_mapping
from modules.core.messages import Tools
from modules.reply_formats.reply_parser import tagged_arguments

_TAGGED: Final = re.compile(r"<function=([^>]+)>")
_NAMED: Final = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]")
_CALL_KEYS: Final = {"name", "arguments", "parameters", "type", "id"}
_CONSTANTS: Final = {"true": True, "false": False, "null": None, "none": None}
_TYPE_NAMES: Final[Mapping[type, str]] = {
    **{str: "string", bool: "boolean", int: "integer", float: "number"},
    **{list: "array", dict: "object", type(None): "null"},
}


class ParsedCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


def read_calls(texts: Iterable[str], tools: Tools, has_marker: bool) -> list[ParsedCall | None]:
    """Return None for each call that is malformed or names no tool. With no marker, a name alone is no call."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
    calls = (call for text in texts for call in _read(text, schemas, has_marker))
    return [call if call and call.name in schemas else None for call in calls]


def _read(text: str, schemas: Mapping[str, Any], has_marker: bool) -> Iterator[ParsedCall | None]:
    if tagged := _TAGGED.match(text):
        name, (arguments, _) = tagged[1].strip(), tagged_arguments(text, 0)
        schema = schemas.get(name, {})
        yield ParsedCall(name, {key: _convert(value, _argument_types(schema, key)) for key, value in arguments})
        return
    named = _NAMED.match(text)
    value = {"name": named[1], "arguments": text[named.end() :]} if named else _json(text)
    for each in map(as_mapping, value if isinstance(value, list) else [value]):
        given = each.get("arguments", each.get("parameters")) or {}
        given = _json(given) if isinstance(given, str) else given  # some models write them as a string
        is_call = "arguments" in each or (each.keys() <= _CALL_KEYS and (has_marker or "parameters" in each))
        is_sound = is_call and isinstance(each.get("name"), str) and isinstance(given, dict)
        yield ParsedCall(each["name"], given) if is_sound else None


def _json(text: str) -> Any:
    """Parse JSON, allowing the raw line breaks that models write in strings. None if it is not JSON even so."""
    with suppress(ValueError, RecursionError):
        return _portable(json.loads(text, strict=False))
    return None


def _portable(value: Any) -> Any:
    """Return the value as plain JSON data.

    Raise ValueError for what a client could not be sent, such as NaN or half of a surrogate pair.
    """
    return json.loads(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())


def _convert(text: str, types: set[str]) -> Any:
    """Give a tagged argument its type. One that may be a string becomes something else only if nothing is lost."""
    for value in _readings(text.strip()):
        kind = _TYPE_NAMES[type(value)]
        is_allowed = not types or kind in types or (kind == "integer" and "number" in types)
        is_lossless = kind not in ("integer", "number") or json.dumps(value) == text
        if kind != "string" and is_allowed and (is_lossless or "string" not in types):
            return value
    return text


def _readings(text: str) -> Iterator[Any]:
    """Yield the text's values as JSON and as Python, which is how templates show a model its earlier calls."""
    if text.lower() in _CONSTANTS:
        yield _CONSTANTS[text.lower()]
    elif (value := _json(text)) is not None:
        yield value
        if isinstance(value, float) and value.is_integer():
            yield int(value)
    elif text.startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            yield _portable(ast.literal_eval(text))


def _argument_types(schema: Mapping[str, Any], key: str) -> set[str]:
    """Return every type that the schema allows for an argument. Empty if it does not say."""
    waiting = [as_mapping(schema.get("properties")).get(key, schema.get("additionalProperties"))]
    types, followed = set[str](), set[str]()
    while waiting:
        part = as_mapping(waiting.pop())
        named = part.get("type")
        types |= {name for name in as_list(named) or [named] if isinstance(name, str)}
        values = [*as_list(part.get("enum")), *([part["const"]] if "const" in part else [])]
        types |= {_TYPE_NAMES[type(value)] for value in values} | ({"null"} if part.get("nullable") else set())
        waiting += [each for keyword in ("anyOf", "oneOf", "allOf") for each in as_list(part.get(keyword))]
        if isinstance(target := part.get("$ref"), str) and target not in followed:
            followed.add(target)
            waiting.append(_resolve(schema, target))
    return types


def _resolve(schema: Any, reference: str) -> Any:
    for step in reference.split("/")[1:]:
        schema = as_mapping(schema).get(step)
    return schema
