"""Find the reasoning, the answer and the tool calls in the text of a chat reply, finished or not."""

import re
from functools import cache
from typing import Final, NamedTuple

import regex

from modules.core.messages import END_THINK, THINK, Part, Reasoning, Text
from modules.core.settings import Settings
from modules.core.stopping import Judge, StopRules
from modules.reply_formats.call_format import ANY_CALL, CallFormat
from modules.reply_formats.registry import CALL_FORMATS, MARKERS, ReplyFormat

_PARAMETER: Final = re.compile(r"\s*<parameter=([^>\n]+)>\n?")
# A value has no escapes. So its closing tag only counts before one that may follow it, and outside a quoted call.
_VALUE_MARK: Final = re.compile(
    r"(?P<opens><function=[^>\n]+>\s*<parameter=)|\n?</parameter>(?=\s*(?:<parameter=[^>\n]+>|(?P<closes></function>)))"
)
_NEXT_CALL: Final = regex.compile(rf"[\s,;]*{ANY_CALL}")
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
    is_cut_off: bool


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


def stop_rules(settings: Settings, is_thinking: bool = False) -> StopRules:
    """Return the rules for a reply in the settings' format. `is_thinking` says that its prompt opens the reasoning."""
    form = ReplyFormat.of(settings)

    def judge(text: str, finished: bool) -> Judge:
        parsed = cache(lambda: parse_reply(text, form, finished))  # only a match needs it
        return lambda at, stop: any(marker in stop for marker in MARKERS) or parsed().is_answer(at + len(stop) - 1)

    so_far = with_opened_reasoning(settings.reply_so_far, is_thinking and form.name != "text")
    return StopRules(settings, so_far, judge)


def with_opened_reasoning(so_far: str, is_thinking: bool) -> str:
    """Return a reply's start with the tag that the chat template wrote for the model, so that it stands on its own."""
    return f"{THINK}\n{so_far}" if is_thinking and THINK not in so_far else so_far


def parts_of(role: str, raw_text: str) -> tuple[Part, ...]:
    """Read a text that was typed or imported. Only a reply can have reasoning."""
    return read_parts(raw_text) if role == "assistant" else (Text(raw_text),)


def read_parts(text: str, finished: bool = True) -> tuple[Part, ...]:
    """Split a reply into reasoning and text, which give it back exactly, but for half a tag that may go on."""
    parsed = parse_reply(text, ReplyFormat("chat"), finished)
    if not _THINKING.match(text):
        return (Text(text[: parsed.certain]),)
    start, end = parsed.reasoning.start, parsed.reasoning.stop
    after = text[end : parsed.answer_start]
    is_whole = finished or END_THINK in after
    reasoning = Reasoning(text=text[start:end], before=text[:start], after=after if is_whole else "")
    return reasoning, Text(text[parsed.answer_start :])


def parse_reply(text: str, form: ReplyFormat, finished: bool) -> ParsedReply:
    if form.name == "text":
        return ParsedReply(range(0), 0, [], len(text))
    opened = _THINKING.match(text)
    start = opened.end() if opened else _skip_space(text, 0)
    if not finished and THINK.startswith(text[start : start + len(THINK)]):
        return ParsedReply(range(start, start), len(text), [], start)
    reasoning = range(0)
    if opened:
        if (end := text.find(END_THINK, start)) < 0:
            end = len(text) - (0 if finished else _partial_length(text, END_THINK))
            return ParsedReply(_trimmed(text, start, end), len(text), [], len(text))
        reasoning, start = _trimmed(text, start, end), _skip_space(text, end + len(END_THINK))
    return ParsedReply(reasoning, start, *_find_calls(text, start, form, finished))


def tagged_arguments(text: str, start: int) -> tuple[list[tuple[str, str]], int | None]:
    """Return the keys and values of the tagged call at `start`, and its end if it is complete."""
    arguments, place = [], text.index(">", start) + 1
    while (opened := _PARAMETER.match(text, place)) and (closed := _value_end(text, opened.end())):
        arguments.append((opened[1], text[opened.end() : closed.start()]))
        place = closed.end()
    closing = _END_FUNCTION.match(text, place)
    return arguments, closing.end() if closing else None


def _value_end(text: str, start: int) -> re.Match[str] | None:
    quoted_calls = 0
    for mark in _VALUE_MARK.finditer(text, start):
        if mark["opens"]:
            quoted_calls += 1
        elif not quoted_calls:
            return mark
        elif mark["closes"]:
            quoted_calls -= 1
    return None


def _find_calls(text: str, place: int, form: ReplyFormat, finished: bool) -> tuple[list[CallBlock], int]:
    """Return the blocks, and how much of the text is certain. No marker counts inside a call."""
    blocks: list[CallBlock] = []
    if not (calls := CALL_FORMATS.get(form.name)):
        return blocks, len(text)
    answer_start, find = place, calls.opening.match if form.is_constrained else calls.opening.search
    while found := find(text, place, partial=not finished):
        if found.partial:
            return blocks, found.start()
        block, is_certain = _read_block(text, calls, found, finished)
        place = block.end
        # With no marker, JSON that a sentence goes on from is only quoted.
        ends_its_line = "\n" in text[len(text[:place].rstrip()) : place]
        is_quoted = not calls.markers and place < len(text) and not (found.start() == answer_start and ends_its_line)
        blocks.append(block._replace(calls=[]) if is_quoted else block)
        if not is_certain:
            return blocks, place
    return blocks, len(text)


def _read_block(text: str, form: CallFormat, opening: regex.Match[str], finished: bool) -> tuple[CallBlock, bool]:
    """Return the block, and whether more text cannot make it longer."""
    calls: list[str] = []
    start = opening.start("call")
    while end := tagged_arguments(text, start)[1] if text.startswith("<function=", start) else _json_end(text, start):
        calls.append(text[start:end])
        following = _NEXT_CALL.match(text, end, partial=not finished)
        if following and not following.partial:
            start = following.start("call")
            continue
        closing = form.closing and form.closing.match(text, end, partial=not finished)
        is_closed = bool(closing and not closing.partial)
        end = _skip_space(text, closing.end() if closing and is_closed else end)
        return CallBlock(opening.start(), end, calls, is_cut_off=False), is_closed or not (following or closing)
    return CallBlock(opening.start(), len(text), calls, is_cut_off=True), finished


def _json_end(text: str, start: int) -> int | None:
    """Return where the brackets balance, or where a tag shows that they never will."""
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
    """Return how much of the marker's start the text ends with."""
    return next((length for length in range(len(marker) - 1, 0, -1) if text.endswith(marker[:length])), 0)
