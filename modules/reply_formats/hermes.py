"""Hermes's and Qwen's calls: JSON or tagged parameters in `<tool_call>` tags. Models with no format are taught it."""

from typing import Final

import regex

from modules.reply_formats.call_format import ANY_CALL, CallFormat, object_start

CALL: Final = "<tool_call>"
END_CALL: Final = "</tool_call>"

HERMES: Final = CallFormat(
    opening=regex.compile(rf"{CALL}\s*(?:```\w*\s*)?{ANY_CALL}"),
    closing=regex.compile(rf"\s*(?:```\s*)?{END_CALL}"),
    around=lambda name: (f"{CALL}\n{object_start(name)}", f"}}\n{END_CALL}"),
    markers=(CALL, END_CALL),
    template_sign=CALL,
)
