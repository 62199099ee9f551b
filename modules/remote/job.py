"""One reply from a remote server. Our own matcher decides its stops."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Final

from modules.engine.draft import FinishReason
from modules.engine.job import Piece, Update
from modules.engine.logprobs import TokenLogprob
from modules.errors import ModelError, TokenloomError, describe
from modules.remote.connection import Connection
from modules.remote.request import Request
from modules.remote.transcript import Transcript, read_logprobs
from modules.settings import Settings
from modules.stopping import Stops

_RECANCEL_SECONDS: Final = 0.2


class RemoteJob:
    """Any thread may `cancel`. The rest runs on the model's event loop."""

    def __init__(
        self, index: int, seed: int, request: Request, settings: Settings, send: Callable[[Update], None]
    ) -> None:
        self.seed = seed
        self._index, self._request, self._send = index, request, send
        self._stops, self._alternatives = Stops(settings.stops), settings.logprobs or 0
        self._transcript = Transcript(settings.logprobs)
        self._held = ""  # the tail that could still become a stop
        self._logprobs: tuple[TokenLogprob, ...] = ()
        self._scored: tuple[TokenLogprob, ...] = ()
        self._task: asyncio.Task[None] | None = None
        self._cancelled = self._finished = False
        self._submitted_at = time.perf_counter()
        self._first_token_at: float | None = None

    def cancel(self) -> None:
        self._cancelled = True
        if task := self._task:
            with suppress(RuntimeError):  # the model is closed, and so the job has ended
                task.get_loop().call_soon_threadsafe(self._abort, task)

    async def run(self, connection: Connection, prepare: Callable[[], Awaitable[None]]) -> None:
        self._task = asyncio.current_task()
        try:
            if not self._cancelled:
                await prepare()
                await self._read(connection)
        except TokenloomError as error:
            self._end("error", error=error)
        except Exception as error:
            cause = connection.address.conceal(describe(error))
            self._end("error", error=ModelError(f"{connection.label} sent a reply that cannot be read ({cause})."))
        finally:
            self._end("cancelled")

    def _abort(self, task: asyncio.Task[None]) -> None:
        if not self._finished:
            self._end("cancelled")
            _interrupt(task)

    async def _read(self, connection: Connection) -> None:
        request, transcript = self._request, self._transcript
        if request.scoring:
            answer = await connection.post("/completions", request.scoring)
            self._scored = read_logprobs(answer["choices"][0]["logprobs"], self._alternatives)
            transcript.prompt_tokens = len(self._scored)
        if request.body is None:
            self._end("length")
            return
        prefix = request.prefix  # it waits for the first token, so that a refused request has no text
        async with aclosing(connection.stream(request.path, request.body)) as chunks:
            async for chunk in chunks:
                text, logprobs = transcript.add(chunk)
                self._logprobs += logprobs
                if transcript.written or transcript.finish_reason:
                    self._first_token_at = self._first_token_at or time.perf_counter()
                    self._take(prefix + text)
                    prefix = ""
                if self._finished:
                    return
        if transcript.finish_reason in (None, "abort", "error"):
            raise connection.cut_off()
        self._held += transcript.ending()  # our own wording, which no stop should cut
        self._end("length" if transcript.finish_reason == "length" else "stop")

    def _take(self, text: str) -> None:
        text = self._held + text
        cut = self._stops.cut(text)
        if cut.stop is not None:
            self._held = text[: cut.length]
            self._end("stop", cut.stop)
        else:
            self._held = text[cut.length :]
            if cut.length:
                self._report(text[: cut.length])

    def _end(self, reason: FinishReason, stop: str | None = None, error: TokenloomError | None = None) -> None:
        self._report(self._held, reason, stop, error)
        self._finished = True

    def _report(
        self,
        text: str,
        reason: FinishReason | None = None,
        stop: str | None = None,
        error: TokenloomError | None = None,
    ) -> None:
        if self._finished:
            return
        now, transcript = time.perf_counter(), self._transcript
        first = self._first_token_at or now
        piece, scored = Piece(text, transcript.written, self._logprobs), self._scored
        self._logprobs = self._scored = ()
        counts = (transcript.prompt_tokens, transcript.cached_tokens)
        times = (first - self._submitted_at, now - first)
        self._send(Update(self._index, piece, *counts, *times, reason, stop, error, scored))


def _interrupt(task: asyncio.Task[None]) -> None:
    """Until it ends: anyio, under httpx, can swallow a cancel that comes just as a connection opens."""
    if task.cancel():
        task.get_loop().call_later(_RECANCEL_SECONDS, _interrupt, task)
