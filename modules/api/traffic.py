"""Requests under way: each runs on a thread, is read from the event loop, and ends when its client leaves."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from typing import Final

from starlette.requests import HTTPConnection, Request

from modules.api.metrics import Metrics
from modules.errors import BusyError, ModelError, UnavailableError
from modules.host import ModelHost
from modules.model import AnyModel
from modules.reply import Reply
from modules.run import Run
from modules.text_generation import Generation

MOST_JOBS: Final = 256  # running or waiting


class Exchange(Run):
    """Unlike the page, a client gets every reply."""

    def __init__(self, host: ModelHost, begin: Callable[[AnyModel], Generation], metrics: Metrics) -> None:
        self._loop, self._metrics, self._arrived_at = asyncio.get_running_loop(), metrics, time.perf_counter()
        self._replies: asyncio.Queue[Reply | None] = asyncio.Queue()
        self.begun, self.ended = asyncio.Event(), asyncio.Event()
        self.began_well = False
        super().__init__(host, begin)

    def record(self, finished: bool) -> None:
        reply = None if finished else self.reply
        if reply and reply.finish_reason == "cancelled" and not self._cancelled.is_set():
            reply, self.failure = replace(reply, finish_reason="error"), UnavailableError("The model was unloaded.")
        self._loop.call_soon_threadsafe(self._deliver, reply, finished)

    async def replies(self) -> AsyncIterator[list[Reply]]:
        """In batches: all that came since the last. A failure is raised after the final replies."""
        while True:
            batch = [await self._replies.get()]
            batch += [self._replies.get_nowait() for _ in range(self._replies.qsize())]
            yield [reply for reply in batch if reply]
            if batch[-1] is None:
                break
        if self.failure:
            raise self.failure

    def _deliver(self, reply: Reply | None, finished: bool) -> None:
        if reply or finished:
            self._replies.put_nowait(reply)
            if not self.begun.is_set():
                self.began_well = bool(reply and (reply.text or reply.finish_reason != "error"))
                self.begun.set()
        if reply and reply.finish_reason:
            self._metrics.count(reply, time.perf_counter() - self._arrived_at)
        if finished:
            self.ended.set()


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
