"""The thread that owns a model. Callers only read from queues, so a slow or vanished one never holds it up."""

import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Literal, NamedTuple

from modules.backends.contract import Backend
from modules.engine.cores import WATCH_SECONDS, Cores
from modules.engine.disk_cache import DiskCache
from modules.engine.job import Job
from modules.engine.prefix_cache import PrefixCache
from modules.engine.scheduler import Scheduler
from modules.engine.sequence import Lane
from modules.errors import InputError, ModelError
from modules.weights.tokenizers.contract import Tokenizer

Load = Callable[[], tuple[Backend, Tokenizer]]
States = tuple[Path, int]  # where a recurrent model's are kept, and in how many bytes


class ModelInfo(NamedTuple):
    """What other threads may know of a model."""

    tokenizer: Tokenizer
    description: str
    path: Literal["tuned", "general"]
    speculates: bool
    context_size: int | None
    decoder_start: Sequence[int]
    keeps_states: bool


class Engine:
    def __init__(self, load: Load, states: States | None = None) -> None:
        self._states = states
        self._jobs: list[Job] = []
        self._requests = 0
        self._changed = threading.Condition()
        self._closed = False
        loaded: Future[ModelInfo] = Future()
        self._thread = threading.Thread(target=self._run, args=(load, loaded), name="engine", daemon=True)
        self._thread.start()
        try:
            self.info = loaded.result()
        except BaseException:
            self._closed = True
            raise

    def submit(self, jobs: list[Job]) -> None:
        if threading.current_thread() is self._thread:
            raise InputError("A filter cannot use the model that it is filtering: each would wait for the other.")
        with self._changed:
            if self._closed:
                raise ModelError("The model has been closed.")
            self._requests += 1
            for job in jobs:
                job.request = self._requests
            self._jobs += jobs
            self._changed.notify()

    def cached_tokens(self, tokens: Sequence[int]) -> int:
        prefixes = self._prefixes()
        return prefixes.would_reuse(Lane(tokens)) if prefixes and tokens else 0

    def keep_on_disk(self, prompt: Sequence[int]) -> None:
        if (prefixes := self._prefixes()) and prefixes.shelf:
            prefixes.shelf.expect(Lane(prompt).tokens)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for job in self._jobs:
                job.cancel()
            self._changed.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self, load: Load, loaded: Future[ModelInfo]) -> None:
        # OpenMP keeps a team of threads for each thread that computes, and stops spinning when the teams outnumber
        # the cores. So loading happens here too.
        try:
            backend, tokenizer = load()
        except BaseException as error:
            loaded.set_exception(error)
            return
        prefixes = PrefixCache(
            backend, DiskCache(backend, *self._states) if self._states and backend.identity else None
        )
        self._prefixes = weakref.ref(prefixes)  # a closed engine must not hold the model
        about = backend.description, backend.path, backend.speculates, backend.context_size, backend.decoder_start
        loaded.set_result(ModelInfo(tokenizer, *about, keeps_states=prefixes.shelf is not None))
        scheduler, cores = Scheduler(backend, prefixes), Cores()
        while jobs := self._wait_for_jobs(cores):
            try:
                backend.keep_to(cores.free())
                scheduler.step(jobs)
            except BaseException as error:  # not one job's fault, but nobody may be left waiting
                for job in jobs:
                    job.fail(error)
            del jobs

    def _wait_for_jobs(self, cores: Cores) -> list[Job]:
        with self._changed:
            self._jobs = [job for job in self._jobs if not job.finished]
            if not self._changed.wait_for(self._is_wanted, WATCH_SECONDS):
                self._changed.wait_for(self._is_wanted)
                cores.forget()
            return list(self._jobs)

    def _is_wanted(self) -> bool:
        return bool(self._jobs) or self._closed
