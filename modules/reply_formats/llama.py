"""Llama's calls have no marker: each is a JSON object that stands in place of a line or a sentence."""

from dataclasses import replace
from typing import Final

import regex

from modules.reply_formats.call_format import CallFormat, object_start

_AT_A_START: Final = r"(?<=(?:\G|\n\s*|(?<!\.\w)[.!?]\s+)\{)"  # "e.g." ends no sentence

LLAMA: Final = CallFormat(
    opening=regex.compile(rf'(?P<call>\{{){_AT_A_START}\s*"(?:name|type|parameters|arguments)"'),
    around=lambda name: (object_start(name, "parameters"), "}"),
    template_sign='"parameters"',
    separator=None,
)
BARE_JSON: Final = replace(LLAMA, around=lambda name: (object_start(name), "}"), template_sign=None)
"""What a remote server is made to write where only a JSON schema can force a call."""
