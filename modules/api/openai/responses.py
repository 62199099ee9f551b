"""Answer a request in one piece or as a stream of events. Both are made of the same deltas."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Final, Protocol

from fastapi.responses import JSONResponse, Response, StreamingResponse

from modules.api.errors import explain
from modules.api.openai.requests import Common
from modules.api.request_tracker import ApiStream
from modules.engine.logprobs import TokenLogprob
from modules.generation.reply import Reply

Json = dict[str, Any]

# A reply that was stopped must not look complete. One that failed gets no reason, and the error follows.
_REASONS: Final[Mapping[str | None, str | None]] = {"cancelled": "length", "error": None}


class Choice(Protocol):
    def delta(self, reply: Reply) -> Json | None:
        """Return the choice's next chunk, if there is anything to say."""

    def whole(self, final: Json) -> Json:
        """Return the choice of an answer that is not streamed, from its only chunk."""


@dataclass
class Answer:
    request: Common
    kind: str
    """OpenAI's `object`."""
    model: str
    choices: Callable[[int], Choice]
    per_prompt: int
    extras: Json = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._id = f"{'chatcmpl' if 'chat' in self.kind else 'cmpl'}-{secrets.token_hex(12)}"
        self._created = int(time.time())
        self._open: dict[int, Choice] = {}
        self._latest: dict[int, Reply] = {}

    async def send(self, stream: ApiStream) -> Response:
        if self.request.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(self._events(stream), headers=headers, media_type="text/event-stream")
        chunks = [chunk async for batch in stream.replies() for chunk in self._chunks(batch)]
        choices = sorted((self._open[chunk["index"]].whole(chunk) for chunk in chunks), key=lambda each: each["index"])
        return JSONResponse(self._envelope(self.kind, choices) | {"usage": self._usage()})

    async def _events(self, stream: ApiStream) -> AsyncIterator[str]:
        kind = f"{self.kind}.chunk" if "chat" in self.kind else self.kind
        options = self.request.stream_options

        def event(chunk: Json) -> str:
            usage = self._usage() if options.continuous_usage_stats else None
            return _event(self._envelope(kind, [chunk]) | ({"usage": usage} if options.include_usage else {}))

        try:
            async for batch in stream.replies():
                if text := "".join(map(event, self._chunks(batch))) if batch else _comment(stream.prefilled_share):
                    yield text
            if options.include_usage:
                yield _event(self._envelope(kind, []) | {"usage": self._usage()})
        except Exception as error:
            yield _event(explain(error)[1])
        yield "data: [DONE]\n\n"

    def _chunks(self, replies: list[Reply]) -> Iterable[Json]:
        for reply in replies:
            self._latest[reply.index] = reply
            if reply.index not in self._open:
                self._open[reply.index] = self.choices(reply.index)
            if (chunk := self._open[reply.index].delta(reply)) is None:
                continue
            reason = _REASONS.get(reply.finish_reason, reply.finish_reason)
            ending = {"stop_string": reply.stop_string, "seed": reply.seed} if reason else {}
            yield {"index": reply.index, "finish_reason": reason, **ending, **chunk}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self.model,
            "choices": choices,
        } | self.extras

    def _usage(self) -> Json:
        """Count the tokens. A prompt counts once, however many replies it has."""
        firsts = [reply for reply in self._latest.values() if reply.index % self.per_prompt == 0]
        read, written = sum(r.prompt_tokens for r in firsts), sum(r.completion_tokens for r in self._latest.values())
        details = {name: sum(getattr(reply, name) for reply in firsts) for name in ("cached_tokens", "dropped_tokens")}
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": details,
        }


class ReturnedTokens:
    """The tokens whose text has been given out: not yet those held back, and never those of a stop or an end."""

    def __init__(self, hidden: frozenset[int]) -> None:
        self._hidden = hidden
        self._next = self._bytes = 0

    def take(self, reply: Reply) -> list[TokenLogprob]:
        taken, released = [], len(reply.raw_text.encode())
        while self._next < len(reply.logprobs) and self._bytes < released:
            entry = reply.logprobs[self._next]
            self._next += 1
            if entry.id not in self._hidden:
                self._bytes += len(entry.piece)
                taken.append(entry)
        return taken


def finite(logprob: float) -> float:
    """Replace minus infinity, which JSON lacks, as OpenAI does."""
    return max(logprob, -9999.0)


def _comment(prefilled: float | None) -> str:
    """Return a line that keeps a stream alive, and that clients ignore."""
    return ": waiting\n\n" if prefilled is None else f": prefill {prefilled:.0%}\n\n"


def _event(data: Json) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"  # ASCII, so that no client splits a line at U+2028
