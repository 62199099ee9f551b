"""A model on another server."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from typing import Final, cast

from modules.core.load_options import LoadOptions
from modules.core.messages import Prompt
from modules.core.settings import Settings
from modules.core.stopping import StopRules
from modules.engine.job import Task, Update
from modules.errors import BusyError, TokenloomError
from modules.models.model import Loaded
from modules.models.remote.address import Address
from modules.models.remote.connection import Connection
from modules.models.remote.dialects import Dialect
from modules.models.remote.discovery import discover
from modules.models.remote.job import RemoteJob
from modules.models.remote.llama_server import LlamaServer
from modules.models.remote.request import build_request
from modules.models.remote.runner import Runner

_PROBE_SECONDS: Final = 2  # between two probes
_PATIENCE_SECONDS: Final = 3


class RemoteModel(Loaded):
    """A `child` is the server at `address`, and ends with the model."""

    def __init__(self, name: str, address: Address, options: LoadOptions, child: LlamaServer | None = None) -> None:
        self._connection = connection = Connection(
            address, "llama-server" if child else f"The server at {address.base}"
        )
        self._runner = Runner(connection, child)
        self._is_reachable, self._next_probe = True, math.inf if child else 0
        super().__init__(name, self._runner.close)
        try:
            if child:
                child.start()
            self._served = self._runner.wait_for(discover(connection, None if child else options.remote_model))
        except BaseException:
            self.close()
            raise
        dialect, model, context_size, _ = self._served
        self.context_size = min(filter(None, (options.ctx_size, context_size)), default=None)
        self.description = f"remote {dialect.name} server, {'started for this file' if child else f'running {model}'}"

    @property
    def dialect(self) -> Dialect:
        return self._served.dialect

    def is_reachable(self) -> bool:
        """A child is not asked: if it has died, the next job starts it again."""
        if time.monotonic() >= self._next_probe:
            self._next_probe = time.monotonic() + _PROBE_SECONDS
            try:
                self._runner.wait_for(self._probe())
                self._is_reachable = True
            except (TokenloomError, TimeoutError, CancelledError) as error:
                self._is_reachable = isinstance(error, BusyError)
        return self._is_reachable

    async def _probe(self) -> None:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            await self._connection.get(f"{self._connection.address.base}/models")

    def encode(self, text: str) -> list[int] | None:
        """With its BOS. None if the server does not tell."""
        if route := self.dialect.tokenizer:
            path, fields = route(text)
            fields |= {"model": self._served.model}  # llama.cpp's router serves several
            return list(self._runner.wait_for(self._connection.post(path, fields, from_root=True))["tokens"])
        return None

    def make_job(
        self,
        index: int,
        choice: int,
        prompt: Prompt,
        settings: Settings,
        rules: StopRules,
        send: Callable[[Update], None],
    ) -> Task:
        """Raises InputError, with the name of each setting that the server cannot honour."""
        seed = settings.draw_seed()
        return RemoteJob(index, seed, build_request(self._served, prompt, settings, seed, choice), rules, send)

    def submit(self, jobs: Sequence[Task]) -> None:
        self._runner.submit(cast(list[RemoteJob], list(jobs)), self._served.slots or len(jobs))
