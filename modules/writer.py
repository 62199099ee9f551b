"""Replies that the page asked for. They belong to the server: they outlive their tab, and are saved as they grow."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Final

from modules.errors import InputError
from modules.host import ModelHost
from modules.model import Model
from modules.run import Run
from modules.store import Store
from modules.text_generation import Generation

_SAVE_SECONDS: Final = 0.5
_REPORTED: Final = (
    "finish_reason",
    "stop_string",
    "seed",
    "dropped_tokens",
    "cached_tokens",
    "completion_tokens",
    "tokens_per_second",
)


@dataclass(frozen=True)
class Plan:
    """A generation, and the stored message that it fills."""

    generation: Generation
    message: int
    details: Mapping[str, Any] = field(default_factory=dict)
    trim: bool = False
    """Whether to drop whitespace around the reply, as a chat does."""


class Writing(Run):
    def __init__(self, host: ModelHost, store: Store, begin: Callable[[Model], Plan]) -> None:
        self.plan: Plan | None = None
        self._store = store
        self._saved_at = time.monotonic()

        def begin_plan(model: Model) -> Generation:
            self.plan = begin(model)
            return self.plan.generation

        super().__init__(host, begin_plan)

    @property
    def shown(self) -> str:
        return self._trimmed(self.reply.text) if self.reply else ""

    def record(self, finished: bool) -> None:
        if self.plan and (finished or time.monotonic() > self._saved_at + _SAVE_SECONDS):
            details = {name: getattr(self.reply, name, None) for name in _REPORTED} | {"error": self.error}
            raw = self._trimmed(self.reply.raw_text) if self.reply else ""
            self._store.write(self.plan.message, raw, self.shown, {**self.plan.details, **details})
            self._saved_at = time.monotonic()

    def _trimmed(self, text: str) -> str:
        return text.strip() if self.plan and self.plan.trim else text


class Writer:
    """At most one reply at a time in each conversation."""

    def __init__(self, host: ModelHost, store: Store) -> None:
        self._host, self._store = host, store
        self._writings: dict[int, Writing] = {}
        self._lock = threading.Lock()

    def start(self, conversation: int, begin: Callable[[Model], Plan]) -> Writing:
        with self._lock:
            self.require_idle(conversation)
            self._writings = {key: writing for key, writing in self._writings.items() if not writing.done}
            writing = self._writings[conversation] = Writing(self._host, self._store, begin)
            return writing

    def writing(self, conversation: int) -> Writing | None:
        writing = self._writings.get(conversation)
        return writing if writing and not writing.done else None

    def require_idle(self, conversation: int) -> None:
        if self.writing(conversation):
            raise InputError("A reply is still being written here. Stop it, or wait for it to end.")

    def stop(self, conversation: int) -> None:
        if writing := self.writing(conversation):
            writing.cancel()

    def close(self, timeout: float = 5) -> None:
        """Stop every reply, and let each save what it has."""
        writings = list(self._writings.values())
        for writing in writings:
            writing.cancel()
        for writing in writings:
            writing.join(timeout)
