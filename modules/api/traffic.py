"""Requests under way: each runs on a thread, is read from the event loop, and ends when its client leaves."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Final

from starlette.requests import HTTPConnection, Request

from modules.api.metrics import Metrics
from modules.errors import BusyError, ModelError, UnavailableError
from modules.limits import MOST_JOBS, MOST_REPLIES, require_at_most
from modules.management.host import ModelHost
from modules.model import AnyModel
from modules.reply import Reply
from modules.run import Run
from modules.text_generation import Generation

_PACE_SECONDS: Final = 0.05  # each write takes a core from the model, so a fast model's tokens go a few at a time


class Exchange(Run):
    """Unlike the page, a client gets every reply."""

    def __init__(self, host: ModelHost, begin: Callable[[AnyModel], Generation], metrics: Metrics) -> None:
        self._loop, self._metrics, self._arrived_at = asyncio.get_running_loop(), metrics, time.perf_counter()
        self._replies: deque[Reply] = deque()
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
            self._replies.append(reply)
        if finished or self._wants_waking:
            self._wants_waking = False
            self._loop.call_soon_threadsafe(self._wake, finished)

    async def replies(self) -> AsyncIterator[list[Reply]]:
        """In batches: all that came since the last. A failure is raised after the final replies."""
        while True:
            is_last = self.ended.is_set()
            self._has_news.clear()
            yield [self._replies.popleft() for _ in range(len(self._replies))]
            if is_last:
                break
            with suppress(TimeoutError):
                async with asyncio.timeout(_PACE_SECONDS):
                    await self.ended.wait()
            self._wants_waking = True
            if not self._replies and not self.ended.is_set():
                await self._has_news.wait()
        if self.failure:
            raise self.failure

    def _wake(self, finished: bool) -> None:
        if not self.begun.is_set():
            first = self._replies[0] if self._replies else None
            self.began_well = bool(first and (first.text or first.finish_reason != "error"))
        for event in (self.begun, self._has_news, *([self.ended] if finished else [])):
            event.set()


class Traffic:
    """Only the event loop's thread uses this."""

    def __init__(self, host: ModelHost) -> None:
        self._host = host
        self._active: dict[Exchange, tuple[int, str, asyncio.Task[None]]] = {}
        self.metrics = Metrics(lambda: self._jobs, lambda: host.model is not None)

    @property
    def _jobs(self) -> int:
        return sum(jobs for jobs, _, _ in self._active.values())

    async def start(
        self,
        connection: HTTPConnection,
        begin: Callable[[AnyModel], Generation],
        jobs: int = 1,
        departure: Callable[[], Awaitable[object]] | None = None,
    ) -> Exchange:
        """Returns with the first reply, as only then has a remote server agreed. Else it raises."""
        require_at_most("The request", jobs, MOST_REPLIES, "replies")
        if self._active and self._jobs + jobs > MOST_JOBS:
            raise BusyError(f"The queue is full: it holds {MOST_JOBS} jobs. Try again soon.")
        exchange = Exchange(self._host, begin, self.metrics)
        leaves = departure() if departure else _disconnect(connection)
        self._active[exchange] = (jobs, _address(connection), asyncio.create_task(self._watch(exchange, leaves)))
        await exchange.begun.wait()
        if not exchange.began_well:
            exchange.cancel()
            await exchange.ended.wait()
            raise exchange.failure or ModelError("The request was cancelled before the model was ready.")
        return exchange

    def cancel_from(self, connection: HTTPConnection) -> None:
        for exchange, (_, address, _) in self._active.items():
            if address == _address(connection):
                exchange.cancel()

    async def _watch(self, exchange: Exchange, leaves: Awaitable[object]) -> None:
        waits = [asyncio.ensure_future(leaves), asyncio.ensure_future(exchange.ended.wait())]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            exchange.cancel()
            del self._active[exchange]
            for wait in waits:
                wait.cancel()


async def _disconnect(connection: HTTPConnection) -> None:
    assert isinstance(connection, Request)
    while (await connection.receive())["type"] != "http.disconnect":
        pass


def _address(connection: HTTPConnection) -> str:
    return connection.client.host if connection.client else ""
