"""The thread that owns a model. Callers only read from queues, so a slow or vanished one never holds it up."""

import threading
import weakref
from collections import abc, deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Literal, NamedTuple

from modules.backends.contract import Backend
from modules.engine.cores import WATCH_SECONDS, Cores
from modules.engine.disk_cache import DiskCache, DiskSpace
from modules.engine.job import Job
from modules.engine.prefix_cache import PrefixCache
from modules.engine.scheduler import Scheduler
from modules.engine.sequence import Sequence
from modules.errors import InputError, ModelError
from modules.weights.tokenizers.contract import Tokenizer

Load = Callable[[], tuple[Backend, Tokenizer]]
BackendChange = Callable[[Backend, Tokenizer], None]


class ModelInfo(NamedTuple):
    """What other threads may know of a model."""

    tokenizer: Tokenizer
    description: str
    path: Literal["tuned", "general"]
    speculates: bool
    context_size: int | None
    decoder_start: abc.Sequence[int]
    has_disk_cache: bool


class Engine:
    """Loads a model on a thread of its own, and runs the scheduler there. Its public methods are thread-safe."""

    def __init__(self, load: Load, disk_space: DiskSpace | None = None) -> None:
        self._disk_space = disk_space
        self._jobs: list[Job] = []
        self._changes: deque[tuple[BackendChange, Future[None]]] = deque()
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

    def change_backend(self, change: BackendChange) -> None:
        """Run `change` on the engine's thread between two steps, and wait for it. Running jobs go on afterwards."""
        done: Future[None] = Future()
        with self._changed:
            if self._closed:
                raise ModelError("The model has been closed.")
            self._changes.append((change, done))
            self._changed.notify()
        done.result()

    def cached_tokens(self, tokens: abc.Sequence[int]) -> int:
        prefix_cache = self._prefix_cache()
        return prefix_cache.cached_tokens(Sequence(tokens)) if prefix_cache and tokens else 0

    def keep_on_disk(self, prompt: abc.Sequence[int]) -> None:
        prefix_cache = self._prefix_cache()
        if prefix_cache and prefix_cache.disk:
            prefix_cache.disk.expect(Sequence(prompt).tokens)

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
            disk = DiskCache(backend, self._disk_space) if self._disk_space and backend.identity else None
            prefix_cache = PrefixCache(backend, disk)
            scheduler = Scheduler(backend, prefix_cache)
        except BaseException as error:
            loaded.set_exception(error)
            return
        self._prefix_cache = weakref.ref(prefix_cache)  # a closed engine must not hold the model
        info = ModelInfo(
            tokenizer=tokenizer,
            description=backend.description,
            path=backend.path,
            speculates=backend.speculates,
            context_size=backend.context_size,
            decoder_start=backend.decoder_start,
            has_disk_cache=disk is not None,
        )
        loaded.set_result(info)
        cores = Cores()
        while (jobs := self._wait_for_jobs(cores)) or self._changes:
            try:
                if self._changes:
                    self._apply_change(backend, tokenizer)
                    scheduler = Scheduler(backend, prefix_cache)
                backend.limit_threads(cores.free())
                scheduler.step(jobs)
            except BaseException as error:  # not one job's fault, but nobody may be left waiting
                for job in jobs:
                    job.fail(error)
            del jobs
        if disk:
            disk.close()

    def _apply_change(self, backend: Backend, tokenizer: Tokenizer) -> None:
        change, done = self._changes.popleft()
        try:
            change(backend, tokenizer)
        except Exception as error:
            done.set_exception(error)
        else:
            self.info = self.info._replace(description=backend.description)
            done.set_result(None)

    def _wait_for_jobs(self, cores: Cores) -> list[Job]:
        with self._changed:
            self._jobs = [job for job in self._jobs if not job.finished]
            if not self._changed.wait_for(self._has_work, WATCH_SECONDS):
                self._changed.wait_for(self._has_work)
                cores.reset()
            return list(self._jobs)

    def _has_work(self) -> bool:
        return bool(self._jobs or self._changes) or self._closed
