"""From the chunks of a server's stream to a reply's text, as a local model would have written it."""

import codecs
import json
import math
import re
from dataclasses import dataclass
from typing import Any, Final

from modules.core.events import FinishReason
from modules.core.messages import END_THINK, THINK
from modules.engine.logprobs import TokenLogprob
from modules.reply_formats.hermes import CALL, END_CALL

UNKNOWN_ID: Final = -1  # OpenAI's log-probabilities name a token only by its text
_SPELLED_BYTES: Final = re.compile(r"bytes:((?:\\x[0-9a-f]{2})+)")  # part of a character
_COMPLETE: Final = ("stop", "tool_calls", "function_call", "eos", "eos_token", "end_turn", "stop_sequence")


@dataclass
class _PartialCall:
    """A tool call whose name and arguments are still arriving."""

    name: str = ""
    arguments: str = ""

    def text(self, is_cut: bool) -> str:
        # Arguments go in as they came, so those that were cut short stay broken, as a local model's would.
        name, arguments = json.dumps(self.name, ensure_ascii=False), self.arguments.strip() or ("" if is_cut else "{}")
        return f'{CALL}\n{{"name": {name}, "arguments": {arguments}}}\n{END_CALL}'


class StreamReader:
    """Turns the chunks of one reply into text, log-probabilities and token counts."""

    def __init__(self, alternatives: int | None, is_thinking: bool) -> None:
        """`is_thinking` says that the reply continues from within its reasoning."""
        self.prompt_tokens = self.cached_tokens = self.completion_tokens = 0
        self.finish_reason: str | None = None
        self._alternatives, self._resumes_thinking, self._is_thinking = alternatives, is_thinking, False
        self._utf16 = codecs.getincrementaldecoder("utf-16-le")("replace")
        self._calls: dict[object, _PartialCall] = {}

    def add(self, chunk: dict[str, Any]) -> tuple[str, tuple[TokenLogprob, ...]]:
        choice = (chunk.get("choices") or [{}])[0]
        delta = choice.get("delta") or {}
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        text = ""
        if thought := delta.get("reasoning_content") or delta.get("reasoning"):
            text = thought if self._is_thinking or self._resumes_thinking else THINK + thought
            self._is_thinking, self._resumes_thinking = True, False
        if answer := choice.get("text") or delta.get("content") or delta.get("refusal"):
            text += self._end_thought() + answer
        for part in delta.get("tool_calls") or ():
            self._add_call(part)
        logprobs = () if self._alternatives is None else read_logprobs(choice.get("logprobs"), self._alternatives)
        if logprobs or text or delta.get("tool_calls"):
            self.completion_tokens += len(logprobs) or 1  # an estimate, until the server reports its count
        self._count(chunk)
        return self._whole_characters(text), logprobs

    @property
    def reason(self) -> FinishReason:
        """The finish reason. An unknown one may mean that the reply was cut short, so it becomes "length"."""
        if self.finish_reason == "content_filter":
            return "content_filter"
        return "stop" if self.finish_reason in _COMPLETE else "length"

    def ending(self) -> str:
        """Return the markup that ends a finished reply: the close of its reasoning, and its tool calls."""
        is_cut = self.reason != "stop"
        if is_cut and not self._calls:
            return ""
        return self._whole_characters(
            self._end_thought() + "\n".join(call.text(is_cut) for call in self._calls.values())
        )

    def _whole_characters(self, text: str) -> str:
        """Join surrogate pairs, which a server may split between two chunks."""
        return self._utf16.decode(text.encode("utf-16-le", "surrogatepass"))

    def _end_thought(self) -> str:
        was_thinking, self._is_thinking = self._is_thinking, False
        return END_THINK if was_thinking else ""

    def _add_call(self, part: dict[str, Any]) -> None:
        function = part.get("function") or {}
        key = part["index"] if "index" in part else part.get("id") or next(reversed(self._calls), None)
        call, arguments = self._calls.setdefault(key, _PartialCall()), function.get("arguments") or ""
        call.name = function.get("name") or call.name
        call.arguments += arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)

    def _count(self, chunk: dict[str, Any]) -> None:
        if timings := chunk.get("timings"):  # llama.cpp
            self.cached_tokens = timings.get("cache_n", 0)
            self.prompt_tokens = self.cached_tokens + timings.get("prompt_n", 0)
            self.completion_tokens = timings.get("predicted_n", self.completion_tokens)
        if usage := chunk.get("usage"):
            self.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or self.cached_tokens
            self.prompt_tokens = usage.get("prompt_tokens") or self.prompt_tokens
            self.completion_tokens = usage.get("completion_tokens") or self.completion_tokens


def read_logprobs(given: dict[str, Any] | None, alternatives: int) -> tuple[TokenLogprob, ...]:
    """Parse either of OpenAI's forms: a list of tokens for a chat, or parallel lists for a text."""
    if not given:
        return ()
    entries = given.get("content") or []
    if tokens := given.get("tokens"):
        tops = given.get("top_logprobs") or [None] * len(tokens)
        entries = [
            {"token": token, "logprob": logprob, "top_logprobs": _entries(top or {})}
            for token, logprob, top in zip(tokens, given["token_logprobs"], tops, strict=False)
        ]
    return tuple(_token(entry, alternatives) for entry in entries)


def _entries(top: dict[str, float]) -> list[dict[str, Any]]:
    return [{"token": token, "logprob": logprob} for token, logprob in top.items()]


def _bytes_of(token: str) -> bytes:
    spelled = _SPELLED_BYTES.fullmatch(token)
    return bytes.fromhex(spelled[1].replace("\\x", "")) if spelled else token.encode(errors="replace")


def _token(entry: dict[str, Any], alternatives: int) -> TokenLogprob:
    piece = bytes(entry.get("bytes") or ()) or _bytes_of(entry["token"])
    top = sorted((_token(each, 0) for each in entry.get("top_logprobs") or ()), key=lambda each: -each.logprob)
    logprob = math.nan if entry.get("logprob") is None else entry["logprob"]
    return TokenLogprob(entry.get("id", UNKNOWN_ID), piece, logprob, tuple(top[:alternatives]))
