"""The thread that owns a model. Callers only read from queues, so a slow or vanished one never holds it up."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Final

from modules.backends.contract import Backend, Feed, Tokenizer
from modules.engine.job import Job
from modules.errors import ModelError

CHUNK: Final = 256  # prompt tokens a turn: a cancel or another job never waits for more
RUNNING_JOBS: Final = 8  # each holds a cache, so later ones wait


class Engine:
    def __init__(self, load: Callable[[], tuple[Backend, Tokenizer]]) -> None:
        self._jobs: list[Job] = []
        self._changed = threading.Condition()
        self._closed = False
        loaded: Future[tuple[Tokenizer, str, int | None]] = Future()
        self._thread = threading.Thread(target=self._run, args=(load, loaded), name="engine", daemon=True)
        self._thread.start()
        try:
            self.tokenizer, self.description, self.context_size = loaded.result()
        except BaseException:
            self._closed = True
            raise

    def submit(self, jobs: list[Job]) -> None:
        with self._changed:
            if self._closed:
                raise ModelError("The model has been closed.")
            self._jobs += jobs
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for job in self._jobs:
                job.cancel()
            self._changed.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self, load: Callable[[], tuple[Backend, Tokenizer]], loaded: Future[Any]) -> None:
        # OpenMP keeps a team of threads for each thread that computes, and stops spinning when the teams outnumber
        # the cores. So loading happens here too.
        try:
            backend, tokenizer = load()
        except BaseException as error:
            loaded.set_exception(error)
            return
        del load
        loaded.set_result((tokenizer, backend.description, backend.context_size))
        sequences: dict[Job, Any] = {}
        while jobs := self._wait_for_jobs():
            for place, job in enumerate(jobs):
                if place < RUNNING_JOBS or job.cancelled:
                    self._take_turn(backend, job, sequences)

    def _wait_for_jobs(self) -> list[Job]:
        with self._changed:
            self._jobs = [job for job in self._jobs if not job.finished]
            self._changed.wait_for(lambda: self._jobs or self._closed)
            return list(self._jobs)

    def _take_turn(self, backend: Backend, job: Job, sequences: dict[Job, Any]) -> None:
        try:
            if not job.end_if_due():
                if job not in sequences:
                    sequences[job] = backend.open()
                tokens = job.tokens[job.read : job.read + CHUNK]
                job.read += len(tokens)
                [logits] = backend.forward([Feed(sequences[job], tokens, int(job.read == len(job.tokens)))])
                if len(logits):
                    job.advance(logits[-1])
        except Exception as error:
            job.fail(error)
        if job.finished and job in sequences:
            backend.free(sequences.pop(job))
