"""The description of one format of tool calls, from which its parser and its grammar both follow."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

import regex

ANY_CALL: Final = r"(?P<call><function=[^>\n]+>|(?:\[\s*)?\{)"
"""The start of a call in JSON, of a list of them, or of one with tagged parameters."""


@dataclass(frozen=True)
class CallFormat:
    opening: regex.Pattern[str]
    """Matches a marker and the start of the first call after it, which is the group `call`."""
    around: Callable[[str], tuple[str, str]]
    """Gives the texts before and after the arguments, for a tool's name."""
    closing: regex.Pattern[str] | None = None
    """Matches the marker after the calls, if there is one."""
    markers: tuple[str, ...] = ()
    """Its tags. They stay in a reply's text even where the tokenizer calls them special."""
    template_sign: str | None = None
    """A text that only the chat templates which teach this format have."""
    separator: str | None = "\n"
    """Between calls. None if the model makes one at a time."""
    prefix: str = ""
    """Before the first call."""
    suffix: str = ""


def object_start(name: str, key: str = "arguments") -> str:
    """Return the JSON of a call up to its arguments."""
    return f'{{"name": {json.dumps(name)}, "{key}": '
