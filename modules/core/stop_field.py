"""Read and write the comma-quoted stop field, such as `"\\n", "###", "Alice:"`. It is parsed, never evaluated."""

import json
import re
import unicodedata
from collections.abc import Iterable
from typing import Final

from modules.core.files import as_pasted
from modules.errors import InputError

# Phones and word processors curl quotes either way round, so any of a kind closes a curly one.
_CLOSERS: Final = {'"': '"', "'": "'"} | dict.fromkeys("“”„", "“”") | dict.fromkeys("‘’", "‘’")
_BRACKETS: Final = {"[": "]", "(": ")"}
_PLAIN_ESCAPES: Final = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True)) | {"\n": ""}
_ESCAPE: Final = re.compile(
    r"\\(?:(?P<hex>x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})|(?P<octal>[0-7]{1,3})|N\{(?P<name>[^}]*)\}|(.))",
    re.DOTALL,
)
_SPACE: Final = re.compile(r"\s*")
_SEPARATORS: Final = re.compile(r"[\s,]*")


class StopFieldError(InputError):
    """A mistake in a stop field. `place` is the index of the mistake in the field, once that has no BOM and no CRLF."""

    def __init__(self, message: str, place: int) -> None:
        super().__init__(message.replace("{place}", f"character {place + 1}", 1))
        self.place = place


def parse_stop_field(field: str) -> list[str]:
    """Return the stops in a field. Raises StopFieldError with the place of a mistake."""
    field = as_pasted(field)
    start, end = _skip(_SPACE, field, 0), len(field.rstrip())
    closer = _BRACKETS.get(field[start : start + 1])
    first = _skip(_SEPARATORS, field, start + bool(closer))
    if field[first : first + 1] in _CLOSERS:
        if closer and field[end - 1] != closer:
            raise StopFieldError("the bracket at {place} is never closed", start)
        return _parse_quoted(field[: end - bool(closer)], first)
    if not field.strip(" \t") or "".join(field.split()) == "[]":
        return []
    if "," in field:
        raise StopFieldError(
            'the comma at {place} is ambiguous. Put each stop in quotes, as in "a", "b"', field.index(",")
        )
    return [_unescape(field, 0)]


def format_stop_field(stops: Iterable[str]) -> str:
    """Return the field that parses to these stops."""
    return ", ".join(json.dumps(stop, ensure_ascii=False) for stop in stops)


def _skip(pattern: re.Pattern[str], field: str, position: int) -> int:
    match = pattern.match(field, position)
    return match.end() if match else position


def _parse_quoted(field: str, position: int) -> list[str]:
    stops = []
    while position < len(field):
        closers = _CLOSERS.get(field[position])
        if closers is None:
            raise StopFieldError("the stop at {place} needs quotes around it", position)
        body = re.compile(rf"((?:\\.|[^\\{closers}])*+)[{closers}]", re.DOTALL).match(field, position + 1)
        if body is None:
            raise StopFieldError("the quote at {place} is never closed", position)
        stops.append(_unescape(body[1], position + 1))
        position = _skip(_SPACE, field, body.end())
        if position < len(field) and field[position] != ",":
            raise StopFieldError("a comma is missing at {place}, or a quote before it needs a backslash", position)
        position = _skip(_SEPARATORS, field, position)
    return stops


def _unescape(text: str, start: int) -> str:
    unescaped = _ESCAPE.sub(lambda escape: _escaped_character(escape, start + escape.start()), text)
    try:  # JSON spells an emoji as two surrogates
        return unescaped.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeError:
        raise StopFieldError(f"the stop at {{place}}, {text!a}, holds half of a surrogate pair", start) from None


def _escaped_character(escape: re.Match[str], place: int) -> str:
    try:
        if escape["hex"]:
            return chr(int(escape["hex"][1:], 16))
        if escape["octal"]:
            return chr(int(escape["octal"], 8))
        if escape["name"] is not None:
            return unicodedata.lookup(escape["name"])
    except (KeyError, ValueError, OverflowError):
        raise StopFieldError(f"at {{place}}, the escape {escape[0]} names no character", place) from None
    letter = escape[0][1]
    if letter in "xuUN":
        raise StopFieldError(f"at {{place}}, the escape {escape[0]} is incomplete. For a backslash, write two", place)
    if letter in "\\/" or letter in _CLOSERS:
        return letter
    return _PLAIN_ESCAPES.get(letter, escape[0])  # as in Python, an unknown escape keeps its backslash
