"""A generation that goes on by itself, on its own thread, whether or not anyone is watching."""

import asyncio
import logging
import threading
from collections.abc import Callable
from typing import Final

from modules.errors import ModelError, TokenloomError, UnavailableError, describe
from modules.generation.loop import Generation
from modules.generation.reply import Reply
from modules.model_manager.host import ModelHost
from modules.models.model import Model

logger = logging.getLogger(__name__)

_POLL_SECONDS: Final = 0.01
_EAGER_SECONDS, _EAGER_POLL_SECONDS = 0.1, 0.003  # for a first token, which is often there at once


class BackgroundReply:
    """Waits for the model, calls `begin`, and keeps the latest reply. Watchers see the newest, and skip the rest."""

    def __init__(self, host: ModelHost, begin: Callable[[Model], Generation]) -> None:
        self.reply: Reply | None = None
        self.by_index: dict[int, Reply] = {}
        """The latest of each, where a generation has several."""
        self.failure: Exception | None = None
        self.done = self.was_unloaded = False
        self.version = 0
        self._generation: Generation | None = None
        self._cancelled = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(host, begin), name="run", daemon=True)
        self._thread.start()

    @property
    def error(self) -> str | None:
        return describe(self.failure) if self.failure else None

    @property
    def prefilled_share(self) -> float | None:
        generation = self._generation
        return generation.prefilled_share if generation else None

    def cancel(self) -> None:
        self._cancelled.set()
        if generation := self._generation:
            generation.cancel()

    def join(self, timeout: float | None = None) -> None:
        self._thread.join(timeout)

    async def changed(self, version: int, *, earliest: float, latest: float) -> None:
        """Wait for the run to pass a version: at least `earliest` seconds unless it ends, and at most `latest`."""
        loop = asyncio.get_running_loop()
        start = loop.time()
        while not self.done and (waited := loop.time() - start) < latest:
            if self.version > version and waited >= earliest:
                return
            await asyncio.sleep(_POLL_SECONDS if earliest or waited > _EAGER_SECONDS else _EAGER_POLL_SECONDS)

    def record(self, finished: bool) -> None:
        """Called on the run's thread after each reply, and once at the end."""

    def _run(self, host: ModelHost, begin: Callable[[Model], Generation]) -> None:
        self._attempt(lambda: self._generate(host, begin))
        self.cancel()
        self._attempt(lambda: self.record(finished=True))
        self._generation, self.done = None, True

    def _generate(self, host: ModelHost, begin: Callable[[Model], Generation]) -> None:
        if (model := host.wait(self._cancelled)) is None:
            return
        try:
            self._generation = begin(model)
        except ModelError:
            if host.model is model:
                raise
            raise UnavailableError("The model was unloaded.") from None
        self.version += 1
        if self._cancelled.is_set():
            self._generation.cancel()
        for self.reply in self._generation:  # noqa: B020
            self.by_index[self.reply.index] = self.reply
            self.was_unloaded |= self.reply.finish_reason == "cancelled" and not self._cancelled.is_set()
            self.version += 1
            host.speed.note(self.reply)
            self.record(finished=False)

    def _attempt(self, step: Callable[[], None]) -> None:
        try:
            step()
        except Exception as error:
            self.failure = self.failure or error
            logger.error("%s", describe(error), exc_info=not isinstance(error, TokenloomError))
