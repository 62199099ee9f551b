"""Try a large grammar in a process of its own first.

llguidance follows rules and references by native recursion. A chain of a few thousand overflows the stack, which would
end the server, and nothing can interrupt a compilation that takes minutes.
"""

import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from functools import lru_cache
from typing import Final

import psutil

from modules.core.limits import CONSTRAINT_SECONDS
from modules.errors import InputError

HARMLESS: Final = 4000  # characters, too few to nest that deep
_WATCH_SECONDS: Final = 0.05
_MOST_SLOWDOWN: Final = 30  # by other programs, before the clock ends a trial in place of its processor time
# Its stack is smaller than that of any thread which will compile the grammar again.
_TRIAL: Final = """
import sys, threading, llguidance
threading.stack_size(2**20)
threading.Thread(target=llguidance.LLMatcher.validate_grammar, args=[sys.stdin.buffer.read().decode()]).start()
"""


def require_survivable(grammar: str) -> None:
    if len(grammar) > HARMLESS and (problem := _trial_of(grammar).problem()):
        raise InputError(problem)


class _Trial:
    """Runs once, however many requests bring its grammar at the same time."""

    def __init__(self, grammar: str) -> None:
        self._grammar, self._lock = grammar, threading.Lock()
        self._problem: str | None = None

    def problem(self) -> str:
        with self._lock:
            if self._problem is None:
                self._problem = _try_out(self._grammar)
            return self._problem


_trial_of: Final = lru_cache(maxsize=32)(_Trial)


def _try_out(grammar: str) -> str:
    """Compile a grammar in a child, and return its problem, if any. The limit is on processor time, not the clock."""
    deadline = time.monotonic() + _MOST_SLOWDOWN * CONSTRAINT_SECONDS
    with tempfile.TemporaryFile() as source:
        source.write(grammar.encode())
        source.seek(0)
        with subprocess.Popen([sys.executable, "-P", "-c", _TRIAL], stdin=source, stderr=subprocess.DEVNULL) as child:
            while _processor_seconds(child.pid) < CONSTRAINT_SECONDS and time.monotonic() < deadline:
                with suppress(subprocess.TimeoutExpired):
                    return "its rules or references form too long a chain" if child.wait(_WATCH_SECONDS) else ""
            child.kill()
    return f"it takes more than {CONSTRAINT_SECONDS} seconds to compile"


def _processor_seconds(pid: int) -> float:
    """Return a process's time with its children's, because on Windows a virtual environment's Python is a launcher."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return float(sum(sum(each.cpu_times()[:2]) for each in (process, *process.children())))
    return 0
