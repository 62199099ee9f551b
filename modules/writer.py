"""Replies that the page asked for. They belong to the server: they outlive their tab, and are saved as they grow."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Final

from modules.errors import InputError
from modules.host import ModelHost
from modules.model import AnyModel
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
    """A generation, and the stored message that it fills. Without one, the text is only for the asker."""

    generation: Generation
    message: int | None
    details: Mapping[str, Any] = field(default_factory=dict)
    trim: bool = False
    """Whether to drop whitespace around the reply, as a chat does."""
    begun: tuple[str, str] = ("", "")
    """What the message has before the generation's text: for prompts, and to show."""


class Writing(Run):
    def __init__(self, host: ModelHost, store: Store, begin: Callable[[AnyModel], Plan], ticket: object) -> None:
        self.ticket = ticket
        self.accepted = False
        self.message: int | None = None
        self.is_saved = True
        self._store, self._trim, self._begun = store, False, ("", "")
        self._saved_at = time.monotonic()

        def begin_plan(model: AnyModel) -> Generation:
            plan = begin(model)  # not kept: its generation would hold the model
            self._details, self._trim, self._begun = plan.details, plan.trim, plan.begun
            self.message, self.accepted = plan.message, True
            return plan.generation

        super().__init__(host, begin_plan)

    @property
    def shown(self) -> str:
        return self._trimmed(self._begun[1] + (self.reply.text if self.reply else ""))

    def record(self, finished: bool) -> None:
        if self.message and (finished or time.monotonic() > self._saved_at + _SAVE_SECONDS):
            details = {name: getattr(self.reply, name, None) for name in _REPORTED} | {"error": self.error}
            raw = self._trimmed(self._begun[0] + (self.reply.raw_text if self.reply else ""))
            self.is_saved = False
            self._store.write(self.message, raw, self.shown, {**self._details, **details})
            self.is_saved, self._saved_at = True, time.monotonic()

    def _trimmed(self, text: str) -> str:
        return text.strip() if self._trim else text


class Writer:
    """At most one reply at a time in each conversation."""

    def __init__(self, host: ModelHost, store: Store) -> None:
        self._host, self._store = host, store
        self._writings: dict[int, Writing] = {}
        self._lock = threading.Lock()

    def start(self, conversation: int, begin: Callable[[AnyModel], Plan], ticket: object = None) -> Writing:
        """The `ticket` is the asker's own mark, by which it can know its reply later."""
        with self._lock:
            self.require_idle(conversation)
            writing = self._writings[conversation] = Writing(self._host, self._store, begin, ticket)
            return writing

    def latest(self, conversation: int) -> Writing | None:
        return self._writings.get(conversation)

    def writing(self, conversation: int) -> Writing | None:
        writing = self.latest(conversation)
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
