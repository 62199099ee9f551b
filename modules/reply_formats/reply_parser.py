"""Find the reasoning, the answer and the tool calls in the text of a chat reply, finished or not."""

import re
from collections.abc import Mapping
from typing import Final, Literal, NamedTuple

import regex

from modules.core.messages import CALL, END_CALL, END_THINK, THINK

ReplyFormat = Literal["text", "chat", "hermes", "mistral", "llama"]
"""`text` has no markup. `chat` may begin with reasoning, and each of the others adds a format of tool calls to that."""

MISTRAL_CALL: Final = "[TOOL_CALLS]"
MARKERS: Final = (THINK, END_THINK, CALL, END_CALL, MISTRAL_CALL)
# A value may hold anything, even this closing tag, so the tag only counts before one that may follow it.
TAGGED_ARGUMENT: Final = re.compile(
    r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=[^>\n]+>|</function>))", re.DOTALL
)

_CALL: Final = r"(?P<call><function=[^>\n]+>|(?:\[\s*)?\{)"
_OPENINGS: Final[Mapping[str, regex.Pattern[str]]] = {
    "hermes": regex.compile(rf"{CALL}\s*(?:```\w*\s*)?{_CALL}"),
    "mistral": regex.compile(r"\[TOOL_CALLS\]\s*(?P<call>[\w.-]+(?:\[CALL_ID\]\w+)?\[ARGS\]\s*\{|(?:\[\s*)?\{)"),
    # Llama has no marker: a call is an object that stands in place of a sentence.
    "llama": regex.compile(r'(?P<call>\{)(?<=(?:\G|[.!?]\s+)\{)\s*"(?:name|type|parameters|arguments)"'),
}
_NEXT_CALL: Final = regex.compile(rf"[\s,;]*{_CALL}")
_CLOSING: Final = regex.compile(rf"\s*(?:```\s*)?{END_CALL}")
_THINKING: Final = re.compile(rf"(?:\s*{THINK})+\s*")
_SPACE: Final = re.compile(r"\s*")
_END_FUNCTION: Final = re.compile(r"\s*</function>")
_JSON_START: Final = re.compile(r"(?:\[\s*)?\{")
_JSON_MARK: Final = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[][{}<]', re.DOTALL)


class CallBlock(NamedTuple):
    """One marker and the calls that follow it, with the whitespace after them."""

    start: int
    end: int
    calls: list[str]
    """The text of each call that is complete."""


class ParsedReply(NamedTuple):
    reasoning: range
    answer_start: int
    blocks: list[CallBlock]
    certain: int
    """More text cannot change the meaning of anything before this place."""

    def is_answer(self, place: int) -> bool | None:
        """Whether the character at this place is part of the answer. None while that depends on what follows."""
        if place >= self.certain:
            return None
        return place >= self.answer_start and not any(block.start <= place < block.end for block in self.blocks)


def with_opened_reasoning(so_far: str, is_thinking: bool) -> str:
    """A reply's start as the parser needs it: with the tag that the chat template wrote for the model."""
    return THINK + so_far if is_thinking and not _THINKING.match(so_far) else so_far


def parse_reply(text: str, form: ReplyFormat, finished: bool) -> ParsedReply:
    if form == "text":
        return ParsedReply(range(0), 0, [], len(text))
    opened = _THINKING.match(text)
    start = opened.end() if opened else _skip_space(text, 0)
    if not finished and THINK.startswith(text[start : start + len(THINK)]):
        return ParsedReply(range(0), len(text), [], start)
    reasoning = range(0)
    if opened:
        if (end := text.find(END_THINK, start)) < 0:
            end = len(text) - (0 if finished else _partial_length(text, END_THINK))
            return ParsedReply(_trimmed(text, start, end), len(text), [], len(text))
        reasoning, start = _trimmed(text, start, end), _skip_space(text, end + len(END_THINK))
    return ParsedReply(reasoning, start, *_find_calls(text, start, form, finished))


def _find_calls(text: str, place: int, form: ReplyFormat, finished: bool) -> tuple[list[CallBlock], int]:
    """Return the blocks, and how much of the text is certain. No marker counts inside a call."""
    blocks: list[CallBlock] = []
    answer_start, opening = place, _OPENINGS.get(form)
    while opening and (found := opening.search(text, place, partial=not finished)):
        if found.partial:
            return blocks, found.start()
        calls, end, is_certain = _read_block(text, found.start("call"), finished)
        place = _skip_space(text, end)
        is_quoted = form == "llama" and found.start() > answer_start and place < len(text)
        blocks.append(CallBlock(found.start(), place, [] if is_quoted else calls))
        if not is_certain:
            return blocks, place
    return blocks, len(text)


def _read_block(text: str, start: int, finished: bool) -> tuple[list[str], int, bool]:
    """Return the complete calls, where the block ends, and whether it cannot go on."""
    calls: list[str] = []
    while end := (_tagged_end if text.startswith("<function=", start) else _json_end)(text, start):
        calls.append(text[start:end])
        following = _NEXT_CALL.match(text, end, partial=not finished)
        if following and not following.partial:
            start = following.start("call")
            continue
        closing = _CLOSING.match(text, end, partial=not finished)
        if closing and not closing.partial:
            return calls, closing.end(), True
        return calls, end, not (following or closing)
    return calls, len(text), finished


def _tagged_end(text: str, start: int) -> int | None:
    place = text.index(">", start) + 1
    while argument := TAGGED_ARGUMENT.match(text, place):
        place = argument.end()
    closing = _END_FUNCTION.match(text, place)
    return closing.end() if closing else None


def _json_end(text: str, start: int) -> int | None:
    """Where the brackets balance, or where a tag shows that they never will."""
    value, depth = _JSON_START.search(text, start), 0
    assert value
    for mark in _JSON_MARK.finditer(text, value.start()):
        if mark[0] == "<":
            return mark.start()
        depth += {"{": 1, "[": 1, "}": -1, "]": -1}.get(mark[0], 0)
        if not depth:
            return mark.end()
    return None


def _skip_space(text: str, place: int) -> int:
    space = _SPACE.match(text, place)
    return space.end() if space else place


def _trimmed(text: str, start: int, end: int) -> range:
    return range(start, start + len(text[start:end].rstrip()))


def _partial_length(text: str, marker: str) -> int:
    """How much of the marker's start the text ends with."""
    return next((length for length in range(len(marker) - 1, 0, -1) if text.endswith(marker[:length])), 0)
