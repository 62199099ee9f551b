"""End a template that runs away. Jinja's sandbox limits what one can reach, but not its time or memory."""

import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, Final, TypeVar

import psutil

from modules.errors import InputError
from modules.limits import LONGEST_PROMPT, MB, TEMPLATE_MEMORY, TEMPLATE_SECONDS

_CHECK_SECONDS: Final = 0.01
_Written = TypeVar("_Written", str, list[int])


class RunawayError(InputError):
    """A template went past a limit."""


def within_budget(render: Callable[..., _Written], *arguments: Any, **options: Any) -> _Written:
    """By tracing this thread, because transformers keeps its Jinja environment to itself."""
    earlier = sys.gettrace()
    sys.settrace(_Budget().enter)
    try:
        written = render(*arguments, **options)
    finally:
        sys.settrace(earlier)
    require_writable(len(written))
    return written


def require_writable(length: float) -> None:
    if length > LONGEST_PROMPT:
        raise RunawayError(f"The chat template writes more than {LONGEST_PROMPT:,} characters.")


class _Budget:
    """It counts the thread's own processor time, so a busy machine refuses nothing."""

    def __init__(self) -> None:
        self._check_at, self._deadline = time.monotonic() + _CHECK_SECONDS, time.thread_time() + TEMPLATE_SECONDS
        self._memory = 0

    def enter(self, frame: FrameType, *_: object) -> Any:
        if frame.f_code.co_filename == "<template>":
            return self._step()
        if (caller := frame.f_back) and "jinja2" in caller.f_code.co_filename:  # a filter may loop too
            self._step()
        return None

    def _step(self, *_: object) -> Any:
        if time.monotonic() > self._check_at:
            memory = psutil.Process().memory_info().rss
            self._memory, self._check_at = self._memory or memory, time.monotonic() + _CHECK_SECONDS
            if time.thread_time() > self._deadline:
                raise RunawayError(f"The chat template runs for more than {TEMPLATE_SECONDS} seconds.")
            if memory > self._memory + TEMPLATE_MEMORY:
                raise RunawayError(f"The chat template takes more than {TEMPLATE_MEMORY // MB} MB.")
        return self._step
