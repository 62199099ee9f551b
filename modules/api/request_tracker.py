"""Requests under way: each runs on a thread, is read from the event loop, and ends when its client leaves."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Final

from starlette.requests import HTTPConnection, Request

from modules.api.metrics import Metrics
from modules.core.limits import JOBS_OF_A_REQUEST, MOST_JOBS, MOST_REPLIES, require_at_most
from modules.errors import BusyError, ModelError, UnavailableError
from modules.generation.loop import Generation
from modules.generation.reply import Reply
from modules.model_manager.host import ModelHost
from modules.models.model import Model
from modules.replies.background import BackgroundReply

_PACE_SECONDS: Final = 0.05  # each write takes a core from the model, so a fast model's tokens go a few at a time
KEEP_ALIVE_SECONDS: Final = 5  # clients and proxies give up on a stream that stays silent
_LONGEST_BACKLOG: Final = 128  # replies. Each holds all the text and log-probabilities so far, so later ones are merged
_MOST_MERGED: Final = 128  # replies in one, because clients refuse an event of over a megabyte


class ApiStream(BackgroundReply):
    """One API request's replies, for the event loop. Unlike the page, a client gets every reply."""

    def __init__(self, host: ModelHost, begin: Callable[[Model], Generation], metrics: Metrics) -> None:
        self._loop, self._metrics, self._arrived_at = asyncio.get_running_loop(), metrics, time.perf_counter()
        self._replies: list[Reply] = []
        self._merged: dict[int, tuple[Reply, int]] = {}  # by index: the latest replies as one, and how many they were
        self._lock = threading.Lock()
        self._has_news, self._wants_waking = asyncio.Event(), True
        self.begun, self.ended = asyncio.Event(), asyncio.Event()
        self.began_well = False
        super().__init__(host, begin)

    def record(self, finished: bool) -> None:
        if (reply := self.reply) and not finished:
            if reply.finish_reason == "cancelled" and not self._cancelled.is_set():
                reply, self.failure = replace(reply, finish_reason="error"), UnavailableError("The model was unloaded.")
            if reply.finish_reason:
                self._metrics.count(reply, time.perf_counter() - self._arrived_at)
            self._queue(reply)
        if finished or self._wants_waking:
            self._wants_waking = False
            self._loop.call_soon_threadsafe(self._wake, finished)

    async def replies(self) -> AsyncIterator[list[Reply]]:
        """Yield the replies in batches of all that came since the last, and an empty one after a long silence.

        A failure is raised after the final replies.
        """
        while True:
            is_last = self.ended.is_set()
            self._has_news.clear()
            if batch := self._take():
                yield batch
            if is_last:
                break
            await _is_set_soon(self.ended, _PACE_SECONDS)
            self._wants_waking = True
            while (
                not self._replies
                and not self.ended.is_set()
                and not await _is_set_soon(self._has_news, KEEP_ALIVE_SECONDS)
            ):
                yield []
        if self.failure:
            raise self.failure

    def _queue(self, reply: Reply) -> None:
        with self._lock:
            if len(self._replies) < _LONGEST_BACKLOG:
                self._replies.append(reply)
                return
            earlier, count = self._merged.pop(reply.index, (None, 0))
            if earlier:
                reply = replace(reply, delta=earlier.delta + reply.delta, events=earlier.events + reply.events)
            if count + 1 < _MOST_MERGED:
                self._merged[reply.index] = reply, count + 1
            else:
                self._replies.append(reply)

    def _take(self) -> list[Reply]:
        with self._lock:
            replies = [*self._replies, *(reply for reply, _ in self._merged.values())]
            self._replies, self._merged = [], {}
        return replies

    def _wake(self, finished: bool) -> None:
        if not self.begun.is_set():
            first = self._replies[0] if self._replies else None
            self.began_well = bool(first and (first.text or first.finish_reason != "error"))
        for event in (self.begun, self._has_news, *([self.ended] if finished else [])):
            event.set()


class RequestTracker:
    """Admits, counts and cancels API requests. Only the event loop's thread uses this."""

    def __init__(self, host: ModelHost) -> None:
        self._host = host
        self._active: dict[ApiStream, tuple[int, str, asyncio.Task[None]]] = {}
        self.metrics = Metrics(lambda: self._jobs, lambda: host.model is not None)

    @property
    def _jobs(self) -> int:
        return sum(jobs for jobs, _, _ in self._active.values())

    async def start(
        self,
        connection: HTTPConnection,
        begin: Callable[[Model], Generation],
        jobs: int = 1,
        departure: Callable[[], Awaitable[object]] | None = None,
    ) -> ApiStream:
        """Start a request, and return at its first reply or raise. Only then has a remote server accepted it.

        A local model has accepted it once it is queued, so a long prefill or wait also returns.
        """
        require_at_most("The request", jobs, MOST_REPLIES, "replies")
        waiting = sum(min(count, JOBS_OF_A_REQUEST) for count, _, _ in self._active.values())
        if waiting + min(jobs, JOBS_OF_A_REQUEST) > MOST_JOBS:
            raise BusyError(f"The queue is full: it holds {MOST_JOBS} jobs. Try again soon.")
        stream = ApiStream(self._host, begin, self.metrics)
        leaves = departure() if departure else _disconnect(connection)
        self._active[stream] = (jobs, _address(connection), asyncio.create_task(self._watch(stream, leaves)))
        while not await _is_set_soon(stream.begun, KEEP_ALIVE_SECONDS):
            if stream.prefilled_share is not None:
                return stream
        if not stream.began_well:
            stream.cancel()
            await stream.ended.wait()
            raise stream.failure or ModelError("The request was cancelled before the model was ready.")
        return stream

    async def wait_for_model(self, request: Request) -> Model:
        """Wait for a load for as long as the client stays, and with no thread, of which there are few."""
        while (model := self._host.model) is None:
            if self._host.error or await request.is_disconnected():
                raise UnavailableError(self._host.error or "The client left before the model was ready.")
            await asyncio.sleep(_PACE_SECONDS)
        return model

    def cancel_from(self, connection: HTTPConnection) -> None:
        for stream, (_, address, _) in self._active.items():
            if address == _address(connection):
                stream.cancel()

    async def _watch(self, stream: ApiStream, leaves: Awaitable[object]) -> None:
        waits = [asyncio.ensure_future(leaves), asyncio.ensure_future(stream.ended.wait())]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            stream.cancel()
            del self._active[stream]
            for wait in waits:
                wait.cancel()


async def _is_set_soon(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


async def _disconnect(connection: HTTPConnection) -> None:
    assert isinstance(connection, Request)
    while (await connection.receive())["type"] != "http.disconnect":
        pass


def _address(connection: HTTPConnection) -> str:
    return connection.client.host if connection.client else ""
