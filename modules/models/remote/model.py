"""A model on another server."""

import asyncio
import math
import time
from collections.abc import Sequence
from concurrent.futures import CancelledError
from typing import Final, cast

from modules.core.load_options import LoadOptions
from modules.core.messages import Prompt, guess_tokens
from modules.core.settings import Settings
from modules.engine.job import Task
from modules.errors import BusyError, TokenloomError
from modules.models.context_window import context_limit, fit_tokens, log_prompt, require_chance_to_fit, require_text
from modules.models.model import Capabilities, JobRequest, Jobs, Model
from modules.models.remote.address import Address
from modules.models.remote.connection import Connection
from modules.models.remote.discovery import discover
from modules.models.remote.job import RemoteJob
from modules.models.remote.llama_server import LlamaServer
from modules.models.remote.request import build_request
from modules.models.remote.runner import Runner
from modules.reply_formats.reply_parser import stop_rules

_PROBE_SECONDS: Final = 2  # between two probes
_PROBE_TIMEOUT_SECONDS: Final = 3


class RemoteModel(Model):
    """A model behind an HTTP API. A `child` is our own llama-server at `address`, which ends with the model."""

    path = "remote"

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
        self.capabilities = Capabilities(
            logprobs=bool(dialect.tokenizer or dialect.scores_prompts),  # another server may refuse the whole request
            own_template=True,
            tools=dialect.takes_tools,
            forced_calls=dialect.enforces_calls,
            calls_with_schema=dialect.mixes_calls_and_schema,
        )

    def is_reachable(self) -> bool:
        """Whether the server answers. A child is not probed, because the next job restarts it if it has died."""
        if time.monotonic() >= self._next_probe:
            self._next_probe = time.monotonic() + _PROBE_SECONDS
            try:
                self._runner.wait_for(self._probe())
                self._is_reachable = True
            except (TokenloomError, TimeoutError, CancelledError) as error:
                self._is_reachable = isinstance(error, BusyError)
        return self._is_reachable

    async def _probe(self) -> None:
        async with asyncio.timeout(_PROBE_TIMEOUT_SECONDS):
            await self._connection.get(f"{self._connection.address.base}/models")

    def encode(self, text: str) -> list[int] | None:
        """Return a text's tokens with its BOS, or None if the server has no route for that."""
        if route := self._served.dialect.tokenizer:
            path, fields = route(text)
            fields |= {"model": self._served.model}  # llama.cpp's router serves several
            return list(self._runner.wait_for(self._connection.post(path, fields, from_root=True))["tokens"])
        return None

    def count_text(self, text: str) -> int:
        return guess_tokens(text) if (tokens := self.encode(text)) is None else len(tokens)

    def make_jobs(self, request: JobRequest) -> Jobs:
        """Build a request for each choice, or raise an InputError that names the settings that the server lacks."""
        prompt, settings, dropped = self._fit(request.prompt, request.settings)
        log_prompt(prompt)
        rules, tasks = stop_rules(settings, self.ends_in_thinking(request.prompt)), []
        for choice in range(settings.n):
            sent = build_request(self._served, prompt, settings, seed := settings.draw_seed(), choice)
            tasks.append(RemoteJob(request.first_index + choice, seed, sent, rules, request.send))
        return Jobs(tasks=tasks, rules=rules, dropped_tokens=dropped)

    def submit(self, tasks: Sequence[Task]) -> None:
        self._runner.submit(cast(list[RemoteJob], list(tasks)), self._served.slots or len(tasks))

    def _fit(self, prompt: Prompt, settings: Settings) -> tuple[Prompt, Settings, int]:
        """Cut the prompt here if the server will tokenize for us. Also returns how many tokens were dropped."""
        if not isinstance(prompt, str):
            return prompt, settings, 0
        require_chance_to_fit(self, prompt, None)
        if not (settings.truncation_length and (tokens := self.encode(require_text(prompt)))):
            return prompt, settings, 0
        fitted = fit_tokens(tokens, self.encode("") or [], context_limit(self, settings), settings)
        settings = settings.model_copy(update={"truncation_length": 0, "max_new_tokens": fitted.budget})
        return fitted.tokens if fitted.dropped else prompt, settings, fitted.dropped
