"""The forms in which people and clients write lists, maps and schemas among the settings."""

import json
import re
import reprlib
from typing import Annotated, Any, Final

from pydantic import AfterValidator, BeforeValidator, Field

from modules.core.limits import LONGEST_STOP, MOST_PHRASES, MOST_STOPS, require_at_most, require_shallow
from modules.core.stop_field import parse_stop_field
from modules.errors import InputError

_WRAPPER_KEYS: Final = {"name", "description", "strict", "schema"}  # OpenAI's, around a schema


def _texts(value: object) -> tuple[str, ...]:
    if not isinstance(value, list | tuple) or not all(isinstance(text, str) for text in value):
        raise InputError(f"expected a list of texts, not {reprlib.repr(value)}")
    require_at_most("it", len(value), MOST_PHRASES, "entries")
    return tuple(value)


def _literal_strings(value: object) -> tuple[str, ...]:
    return tuple(filter(None, _texts([value] if isinstance(value, str) else value)))


def _quoted_strings(value: object) -> tuple[str, ...]:
    return _literal_strings(parse_stop_field(value) if isinstance(value, str) else value)


def _within_stop_limits(stops: tuple[str, ...]) -> tuple[str, ...]:
    require_at_most("it", len(stops), MOST_STOPS, "stops")
    require_at_most("a stop", max(map(len, stops), default=0), LONGEST_STOP, "characters")
    return stops


def _choices(value: object) -> tuple[str, ...]:
    if not (choices := _texts(parse_stop_field(value) if isinstance(value, str) else value)):
        raise InputError("it needs at least one choice")
    return choices


def _words(value: object) -> object:
    return re.findall(r"[^\s,]+", str(value)) if isinstance(value, str | int) else value


def _names(value: object) -> tuple[str, ...]:
    return tuple(name.lower() for name in _texts(_words(value)))


def _json_object(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.removeprefix("\ufeff")) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not JSON: {error}") from None


def _schema(value: Any) -> object:
    schema = _closed(value.model_json_schema()) if hasattr(value, "model_json_schema") else _json_object(value)
    is_wrapped = isinstance(schema, dict) and "schema" in schema and schema.keys() <= _WRAPPER_KEYS
    require_shallow("it", schema)
    return schema["schema"] if is_wrapped else schema


def _closed(schema: Any) -> Any:
    """Forbid other keys in a schema. A pydantic model allows them, and a small model would invent them without end."""
    if isinstance(schema, list):
        return [_closed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    closing = {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
    return closing | {key: _closed(item) for key, item in schema.items()}


TokenId = Annotated[int, Field(ge=0)]
QuotedStrings = Annotated[tuple[str, ...], BeforeValidator(_quoted_strings)]
LiteralStops = Annotated[tuple[str, ...], BeforeValidator(_literal_strings), AfterValidator(_within_stop_limits)]
QuotedStops = Annotated[QuotedStrings, AfterValidator(_within_stop_limits)]
Choices = Annotated[tuple[str, ...], BeforeValidator(_choices)]
Names = Annotated[tuple[str, ...], BeforeValidator(_names)]
TokenIds = Annotated[tuple[TokenId, ...], Field(fail_fast=True), BeforeValidator(_words)]
Biases = Annotated[
    dict[TokenId, Annotated[float, Field(ge=-1e6, le=1e6)]], BeforeValidator(lambda value: _json_object(value) or {})
]
Schema = Annotated[dict[str, Any] | None, BeforeValidator(_schema)]
