"""Split a reply, as it streams, into reasoning, the answer and tool calls."""

from collections.abc import Sequence
from typing import NamedTuple

from modules.core.messages import Tools
from modules.reply_formats.reply_parser import parse_reply
from modules.reply_formats.tool_call_parser import ParsedCall, read_calls


class Delta(NamedTuple):
    """What became certain. Calls come at the end."""

    reasoning: str
    answer: str
    calls: Sequence[ParsedCall] = ()


class StreamParser:
    def __init__(self, form: str, tools: Tools = (), so_far: str = "", keeps_space: bool = False) -> None:
        """`so_far` is text that the reader has. With `keeps_space`, whitespace straight after it is not dropped."""
        self._form, self._tools, self._text, self._keeps_space = form, tools, so_far, keeps_space
        self._begun = self._given = len(so_far)

    def add(self, text: str, finished: bool) -> Delta:
        self._text += text
        parsed = parse_reply(self._text, self._form, finished)
        blocks = [block for block in parsed.blocks if block.end > self._begun]
        calls: list[ParsedCall] = []
        if finished:  # what only looked like a call is part of the answer
            found = {block.start: read_calls(block.calls, self._tools) for block in blocks}
            blocks = [block for block in blocks if found[block.start]]
            calls = [call for each in found.values() for call in each]
        end = blocks[0].start if blocks else parsed.certain
        if blocks or (self._tools and not finished):
            end = len(self._text[:end].rstrip())
        reasoning = self._take(parsed.reasoning.start, parsed.reasoning.stop)
        return Delta(reasoning, self._take(parsed.answer_start, end), calls)

    def _take(self, start: int, end: int) -> str:
        if end <= max(start, self._given):
            return ""
        is_joined = self._keeps_space and self._given == self._begun and self._text[self._begun : start].isspace()
        start, self._given = self._begun if is_joined else max(start, self._given), end
        return self._text[start:end]
