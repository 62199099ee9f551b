"""Mistral's calls: `[TOOL_CALLS]`, and then a name with its arguments, or in older models a JSON list."""

from dataclasses import replace
from typing import Final

import regex

from modules.reply_formats.call_format import CallFormat, object_start

MISTRAL: Final = CallFormat(
    opening=regex.compile(r"\[TOOL_CALLS\]\s*(?P<call>[\w.-]+(?:\[CALL_ID\]\w+)?\[ARGS\]\s*\{|(?:\[\s*)?\{)"),
    around=lambda name: (f"[TOOL_CALLS]{name}[ARGS]", ""),
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    template_sign="[ARGS]",
    separator="",
)
MISTRAL_LIST: Final = replace(
    MISTRAL,
    around=lambda name: (object_start(name), "}"),
    template_sign="[TOOL_CALLS]",
    separator=", ",
    prefix="[TOOL_CALLS] [",
    suffix="]",
)
