"""The one thread that talks to a server, for any number of jobs."""

import asyncio
import threading
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

from modules.errors import ModelError
from modules.models.remote.connection import Connection
from modules.models.remote.job import RemoteJob
from modules.models.remote.llama_server import LlamaServer

T = TypeVar("T")


class Runner:
    """An event loop on a thread of its own, which runs a remote model's requests."""

    def __init__(self, connection: Connection, child: LlamaServer | None) -> None:
        self._connection, self._child = connection, child
        self._jobs: dict[asyncio.Task[None], RemoteJob] = {}
        self._lock, self._closed = threading.Lock(), False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="remote", daemon=True)
        self._thread.start()

    def wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        with self._lock:
            if self._closed:
                work.close()
                raise ModelError("The model has been closed.")
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        return future.result()

    def submit(self, jobs: Sequence[RemoteJob], at_once: int) -> None:
        """Start one request's jobs, `at_once` at a time, so that they do not fill the server's queue."""
        with self._lock:
            if self._closed:
                raise ModelError("The model has been closed.")
            self._loop.call_soon_threadsafe(self._start, jobs, at_once)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._loop.call_soon_threadsafe(self._loop.stop)
        if threading.current_thread() is not self._thread:  # the garbage collector may call from any thread
            self._thread.join()

    def _run(self) -> None:
        try:
            self._loop.run_forever()
            self._loop.run_until_complete(self._wind_down())
            self._loop.close()
        finally:
            if self._child:
                self._child.close()

    def _start(self, jobs: Sequence[RemoteJob], at_once: int) -> None:
        slot = partial(self._slot, asyncio.Semaphore(at_once))
        for job in jobs:
            task = self._loop.create_task(job.run(self._connection, slot))
            self._jobs[task] = job
            task.add_done_callback(self._jobs.pop)

    @asynccontextmanager
    async def _slot(self, slots: asyncio.Semaphore) -> AsyncIterator[None]:
        async with slots:
            if self._child and not self._child.is_ready:
                await asyncio.to_thread(self._child.start)
            yield

    async def _wind_down(self) -> None:
        for job in self._jobs.values():
            job.cancel()
        await asyncio.gather(*self._jobs, return_exceptions=True)
        for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):  # a thread in `wait_for` waits for each
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._connection.close()
        await self._loop.shutdown_asyncgens()
