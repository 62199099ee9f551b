"""One reply from a remote server. Our own matcher decides its stops."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, aclosing, suppress
from typing import Final

from modules.core.events import FinishReason
from modules.core.messages import END_THINK, THINK
from modules.core.stopping import StopMatcher, StopRules
from modules.engine.job import Piece, Update
from modules.engine.logprobs import TokenLogprob
from modules.errors import ModelError, TokenloomError, describe
from modules.models.remote.connection import Connection
from modules.models.remote.request import ServerRequest
from modules.models.remote.stream_reader import StreamReader, read_logprobs

_RECANCEL_SECONDS: Final = 0.2


class RemoteJob:
    """One streamed request. Any thread may `cancel` it, and the rest runs on the model's event loop."""

    prefilled_share = None

    def __init__(
        self, index: int, seed: int, request: ServerRequest, rules: StopRules, send: Callable[[Update], None]
    ) -> None:
        self.seed, self.is_urgent = seed, False
        self._index, self._request, self._send = index, request, send
        self._matcher, self._alternatives = StopMatcher(rules), request.alternatives or 0
        is_thinking = THINK in rules.so_far and END_THINK not in rules.so_far
        self._reader = StreamReader(request.alternatives, is_thinking)
        self._logprobs: tuple[TokenLogprob, ...] = ()
        self._prompt_logprobs: tuple[TokenLogprob, ...] = ()
        self._task: asyncio.Task[None] | None = None
        self._cancelled = self._finished = False
        self._submitted_at = time.perf_counter()
        self._first_token_at: float | None = None

    def cancel(self) -> None:
        self._cancelled = True
        if task := self._task:
            with suppress(RuntimeError):  # the model is closed, and so the job has ended
                task.get_loop().call_soon_threadsafe(self._abort, task)

    async def run(self, connection: Connection, slot: Callable[[], AbstractAsyncContextManager[None]]) -> None:
        self._task = asyncio.current_task()
        try:
            if not self._cancelled:
                async with slot():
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
        request, reader = self._request, self._reader
        if request.scoring:
            answer = await connection.post("/completions", request.scoring)
            self._prompt_logprobs = read_logprobs(answer["choices"][0]["logprobs"], self._alternatives)
            reader.prompt_tokens = len(self._prompt_logprobs)
        if request.body is None:
            self._end("length")
            return
        prefix = request.prefix  # it waits for the first token, so that a refused request has no text
        async with aclosing(connection.stream(request.path, request.body)) as chunks:
            async for chunk in chunks:
                text, logprobs = reader.add(chunk)
                self._logprobs += logprobs
                if reader.completion_tokens or reader.finish_reason:
                    self._first_token_at = self._first_token_at or time.perf_counter()
                    self._take(prefix + text)
                    prefix = ""
                if self._finished:
                    return
        if reader.finish_reason in (None, "abort", "error"):
            raise connection.cut_off()
        self._end(reader.reason, ending=reader.ending())

    def _take(self, text: str) -> None:
        self._matcher.add(text, max(self._reader.completion_tokens, 1))
        if self._matcher.stop is not None:
            self._end("stop")
        elif released := self._matcher.release():
            self._report(released)

    def _end(self, reason: FinishReason, error: TokenloomError | None = None, ending: str = "") -> None:
        """Send the last update. `ending` is markup of ours, such as tool calls, so stops are not matched in it."""
        text = self._matcher.release(finished=True)
        self._report(text + ending if self._matcher.stop is None else text, reason, error)
        self._finished = True

    def _report(self, text: str, reason: FinishReason | None = None, error: TokenloomError | None = None) -> None:
        if self._finished:
            return
        now, reader = time.perf_counter(), self._reader
        first = self._first_token_at or now
        update = Update(
            index=self._index,
            piece=Piece(text, reader.completion_tokens, self._logprobs),
            prompt_tokens=reader.prompt_tokens,
            cached_tokens=reader.cached_tokens,
            prompt_seconds=first - self._submitted_at,
            completion_seconds=now - first,
            finish_reason=reason,
            stop_string=self._matcher.stop,
            error=error,
            prompt_logprobs=self._prompt_logprobs,
            withheld=self._matcher.withheld,
        )
        self._logprobs = self._prompt_logprobs = ()
        self._send(update)


def _interrupt(task: asyncio.Task[None]) -> None:
    """Cancel a task until it ends, because anyio can swallow a cancel that comes just as a connection opens."""
    if task.cancel():
        task.get_loop().call_later(_RECANCEL_SECONDS, _interrupt, task)
