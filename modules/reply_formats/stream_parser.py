"""Split a reply, as it streams, into reasoning, the answer and tool calls."""

from collections.abc import Sequence
from typing import NamedTuple

from modules.core.messages import Tools
from modules.reply_formats.registry import CALL_FORMATS, ReplyFormat
from modules.reply_formats.reply_parser import CallBlock, parse_reply
from modules.reply_formats.tool_call_parser import ParsedCall, read_calls


class Delta(NamedTuple):
    """What became certain. Calls come at the end."""

    reasoning: str
    answer: str
    calls: Sequence[ParsedCall] = ()


class StreamParser:
    def __init__(self, form: ReplyFormat, tools: Tools = (), so_far: str = "", keeps_space: bool = False) -> None:
        """`so_far` is text that the reader has. With `keeps_space`, whitespace straight after it is not dropped."""
        self._form, self._tools, self._text, self._keeps_space = form, tools, so_far, keeps_space
        self._begun = self._given = len(so_far)

    def add(self, text: str, finished: bool) -> Delta:
        self._text += text
        parsed = parse_reply(self._text, self._form, finished)
        blocks = [block for block in parsed.blocks if block.end > self._begun]
        calls, unread = self._read(blocks) if finished else ([], [])
        blocks = [block for block in blocks if block not in unread]
        end = blocks[0].start if blocks else parsed.certain
        if blocks or (self._tools and not finished):
            end = len(self._text[:end].rstrip())
        reasoning = self._take(parsed.reasoning.start, parsed.reasoning.stop)
        later = [self._text[block.start : block.end].rstrip() for block in unread if block.start >= end]
        answer = self._take(parsed.answer_start, end)
        return Delta(reasoning, "\n".join([answer, *later] if end > parsed.answer_start else later), calls)

    def _read(self, blocks: list[CallBlock]) -> tuple[list[ParsedCall], list[CallBlock]]:
        """Return the sound calls, and the blocks that hold anything else. Those stay in the answer, as a sign."""
        calls, unread = list[ParsedCall](), list[CallBlock]()
        for block in blocks:
            found = read_calls(block.calls, self._tools, has_marker=bool(CALL_FORMATS[self._form.name].markers))
            calls += filter(None, found)
            if block.is_cut_off or not found or None in found:
                unread.append(block)
        return calls, unread

    def _take(self, start: int, end: int) -> str:
        if end <= max(start, self._given):
            return ""
        is_joined = self._keeps_space and self._given == self._begun and self._text[self._begun : start].isspace()
        start, self._given = self._begun if is_joined else max(start, self._given), end
        return self._text[start:end]
