"""Render chat templates in worker processes, which are killed when a template runs away.

Jinja's sandbox limits what a template can reach, but one step such as `'a'.ljust(10**10)` can take any time or memory.
"""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from queue import LifoQueue
from typing import IO, Any, Final, cast

import psutil

from modules.core.limits import LONGEST_PROMPT, MB, TEMPLATE_MEMORY, TEMPLATE_SECONDS
from modules.core.paths import ABOVE_THE_PACKAGE
from modules.errors import InputError

_MOST_WORKERS: Final = 4
_CHECK_SECONDS: Final = 0.01


class TemplateError(InputError):
    """A template failed or refused its messages. A mistake in its syntax has a `line`."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


class RunawayError(TemplateError):
    """A template went past a limit."""


def render_template(source: str, messages: Sequence[Mapping[str, Any]], /, **variables: Any) -> str:
    """Return the text that transformers would make of the messages. Thread-safe."""
    request = json.dumps({"source": source, "messages": messages, "variables": variables}).encode()
    idle = _idle_workers(os.getpid())
    worker = idle.get()
    try:
        if worker is None or not worker.is_running:
            worker = _Worker()
        answer = worker.ask(request)
    finally:
        idle.put(worker)
    if "is_too_large" in answer:
        raise _too_large()
    if "problem" in answer:
        raise TemplateError(answer["problem"], answer.get("line"))
    if len(answer["text"]) > LONGEST_PROMPT:
        raise RunawayError(f"The chat template writes more than {LONGEST_PROMPT:,} characters.")
    return str(answer["text"])


class _Worker:
    """One process of `worker.py`. It exits when its input closes, and so when this process does."""

    def __init__(self) -> None:
        command, pipe = [sys.executable, "-m", "modules.core.templates.worker"], subprocess.PIPE
        self._child = subprocess.Popen(
            command, cwd=ABOVE_THE_PACKAGE, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True
        )
        self._input, self._output = cast(IO[bytes], self._child.stdin), cast(IO[bytes], self._child.stdout)
        self._process = psutil.Process(int(self._output.readline()))
        self._thread = ThreadPoolExecutor(1, "template")

    @property
    def is_running(self) -> bool:
        return self._child.poll() is None

    def ask(self, request: bytes) -> dict[str, Any]:
        """Return the worker's answer. Only its own processor time counts, so a busy machine refuses nothing."""
        is_reusable = False
        try:
            deadline = self._seconds() + TEMPLATE_SECONDS
            answer = self._thread.submit(self._exchange, request)
            while not wait([answer], _CHECK_SECONDS).done:
                if self._seconds() > deadline:
                    raise RunawayError(f"The chat template runs for more than {TEMPLATE_SECONDS} seconds.")
                if self._memory() > TEMPLATE_MEMORY:
                    raise _too_large()
            is_reusable = self._memory() < TEMPLATE_MEMORY / 2  # what it keeps would count against the next template
            return dict(json.loads(answer.result()))
        except (OSError, psutil.Error, json.JSONDecodeError):
            is_reusable = False
            raise RunawayError("The chat template was cut short, perhaps for lack of memory.") from None
        finally:
            if not is_reusable:
                self._kill()

    def _exchange(self, request: bytes) -> bytes:
        self._input.write(request + b"\n")
        self._input.flush()
        return self._output.readline()

    def _seconds(self) -> float:
        return float(sum(self._process.cpu_times()[:2]))

    def _memory(self) -> int:
        return int(self._process.memory_info().rss)

    def _kill(self) -> None:
        with suppress(psutil.Error):
            self._process.kill()
        self._thread.shutdown()
        with suppress(OSError):  # a request may be left in the broken pipe
            self._input.close()
        self._output.close()
        self._child.wait()


@cache
def _idle_workers(process: int) -> LifoQueue[_Worker | None]:
    """Return the pool of one process, which a fork must not share. None stands for a worker that is yet to start."""
    idle = LifoQueue[_Worker | None]()
    for _ in range(_MOST_WORKERS):
        idle.put(None)
    return idle


def _too_large() -> RunawayError:
    return RunawayError(f"The chat template takes more than {TEMPLATE_MEMORY // MB} MB.")
