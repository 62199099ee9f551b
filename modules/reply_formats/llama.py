"""Llama's calls have no marker: each is a JSON object that stands in place of a sentence."""

from dataclasses import replace
from typing import Final

import regex

from modules.reply_formats.call_format import CallFormat, object_start

LLAMA: Final = CallFormat(
    opening=regex.compile(r'(?P<call>\{)(?<=(?:\G|[.!?]\s+)\{)\s*"(?:name|type|parameters|arguments)"'),
    around=lambda name: (object_start(name, "parameters"), "}"),
    template_sign='"parameters"',
    separator=None,
)
BARE_JSON: Final = replace(LLAMA, around=lambda name: (object_start(name), "}"), template_sign=None)
"""What a remote server is made to write where only a JSON schema can force a call."""
