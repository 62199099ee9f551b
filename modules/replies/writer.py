"""Replies that the page asked for. They belong to the server: they outlive their tab, and are saved as they grow."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Final

from modules.core.messages import Message
from modules.core.settings import Settings
from modules.errors import InputError
from modules.generation.loop import Generation
from modules.generation.reply import Reply
from modules.model_manager.host import ModelHost
from modules.models.model import Model
from modules.replies.background import BackgroundReply
from modules.replies.receipts import Receipt, load_receipt, save_receipt
from modules.replies.tokens import Token, place_tokens, retyped_tokens, within
from modules.storage.database import StorageError, Store, StoredMessage
from modules.storage.database.intents import once

UNFINISHED: Final[Mapping[str, Any]] = {"finish_reason": None}
"""What a reply says of itself if the server dies before it is saved."""
ENDED: Final[Mapping[str, Any]] = {"finish_reason": "stop"}
"""What it says if the user picked the token that ends it."""

KEPT_WRITINGS: Final = 32
"""Finished ones, which hold every token's alternatives. Only a tab that is still following one needs it."""

_EMPTY: Final = Message.of("assistant", "")
_SAVE_SECONDS: Final = 0.5
_RECEIPT_SECONDS: Final = 5
_REPORTED: Final = ("finish_reason", "stop_string", "seed", "dropped_tokens", "cached_tokens", "tokens_per_second")


@dataclass(frozen=True)
class Plan:
    """A generation, and the stored messages that its replies fill. Without any, nothing is stored."""

    generation: Generation
    add_messages: Callable[[], Sequence[int]] | None = None
    """Runs in a transaction, and returns a message for each reply."""
    details: Mapping[str, Any] = field(default_factory=dict)
    begun: tuple[Message, Message] = (_EMPTY, _EMPTY)
    """What the message has before the generation's text: for prompts, and to show."""
    tokens: Sequence[Token] = ()
    """Those of the text that it has begun with."""
    thinking: tuple[int, bool] | None = None
    """For the receipt."""


def withheld_text(store: Store, reply: StoredMessage, settings: Settings) -> str:
    """Return what one of the user's stops kept out of a reply. Going on begins with it, or the stop strikes again."""
    if (stop := reply.details.get("stop_string")) not in settings.stops:
        return ""
    if "withheld" not in reply.details and reply.text == reply.text.rstrip():
        with suppress(InputError):  # in an imported or a migrated chat, only the receipt has the space before the stop
            written = load_receipt(store, reply.id).text
            return written[len(written.rstrip()) :] + str(stop)
    return str(reply.details.get("withheld", stop))


class Writing(BackgroundReply):
    """A reply that is saved as it grows. It shows only what is saved, so a kill loses nothing that was seen."""

    def __init__(self, host: ModelHost, store: Store, begin: Callable[[Model], Plan], request_id: object) -> None:
        self.request_id = request_id
        self.accepted = False
        self.messages: Sequence[int] = ()
        self.is_saved = True
        self.beginning = threading.RLock()
        """While it is held, the writing either has its messages, or has not looked at the conversation yet."""
        self._store, self._begun = store, (_EMPTY, _EMPTY)
        self._saving = threading.Lock()
        self._saved: dict[int, Reply] = {}
        self._saved_version = -1
        self._saved_at, self._receipt_at = time.monotonic(), -float("inf")

        def begin_plan(model: Model) -> Generation:
            with self.beginning:
                plan = begin(model)  # not kept: its generation would hold the model
                plan.generation.prioritise()
                self._details = {"model": model.name, **plan.details}
                self._begun, self._begun_tokens = plan.begun, plan.tokens
                self._ends = model.vocabulary.ends if model.vocabulary else frozenset()
                self._receipt = Receipt.of(model, plan.generation, plan.thinking)
                self.messages = once(store, request_id, plan.add_messages) if plan.add_messages else ()
                self.accepted = True
            return plan.generation

        super().__init__(host, begin_plan)

    @property
    def message(self) -> int | None:
        return self.messages[0] if self.messages else None

    def content(self, index: int = 0) -> Message:
        """Return a reply as later prompts get it."""
        return self._contents(self._saved.get(index))[0]

    def displayed(self, index: int = 0) -> Message:
        """Return a reply as the page shows it, after extensions."""
        return self._contents(self._saved.get(index))[1]

    def tokens(self, index: int) -> list[Token]:
        """Return a reply's tokens, placed in the message's raw text."""
        return self._tokens(self._saved.get(index))

    def catch_up(self) -> None:
        """Save the newest text, so that a frame can show it. If the disk is full, the reply's own thread says so."""
        if self.accepted and not self.done and self.version != self._saved_version:
            with suppress(StorageError):
                self._save(with_receipt=False)

    def record(self, finished: bool) -> None:
        if finished or time.monotonic() > self._saved_at + _SAVE_SECONDS:
            self._save(with_receipt=finished or time.monotonic() > self._receipt_at + _RECEIPT_SECONDS)

    def _save(self, with_receipt: bool) -> None:
        with self._saving:
            version, replies = self.version, dict(self.by_index)
            self.is_saved = False
            try:
                with self._store.transaction():
                    for index, message in enumerate(self.messages):
                        reply = replies.get(index)
                        raw, shown = self._contents(reply)
                        self._store.write(message, raw.parts, shown.parts, self._describe(reply))
                        if with_receipt and reply:
                            save_receipt(self._store, message, self._receipt.with_reply(reply), self._tokens(reply))
                            self._receipt_at = time.monotonic()
            finally:  # text that cannot be stored can still be copied from the page
                self._saved, self._saved_version = replies, version
            self.is_saved, self._saved_at = True, time.monotonic()

    def _contents(self, reply: Reply | None) -> tuple[Message, Message]:
        if reply is None:
            return self._begun
        if reply.raw_message and reply.message:
            return reply.raw_message, reply.message
        raw, shown = (each.raw_text for each in self._begun)
        return Message.of("assistant", raw + reply.raw_text), Message.of("assistant", shown + reply.text)

    def _tokens(self, reply: Reply | None) -> list[Token]:
        begun = self._begun[0].raw_text
        placed = place_tokens(reply, self._ends) if reply else ()
        tokens = [*self._begun_tokens, *(token.moved(len(begun)) for token in placed)]
        if not (reply and reply.message):
            return tokens
        raw = begun + reply.raw_text  # a chat's message lacks the whitespace around this
        return within(tokens, len(raw) - len(raw.lstrip()), len(raw.rstrip()))

    def _describe(self, reply: Reply | None) -> dict[str, Any]:
        details = {name: getattr(reply, name, None) for name in _REPORTED} | {"error": self.error}
        details["completion_tokens"] = reply and reply.completion_tokens - retyped_tokens(reply)
        if reply and reply.stop_string:
            raw = self._begun[0].raw_text + reply.raw_text
            details["withheld"] = (raw[len(raw.rstrip()) :] if reply.message else "") + reply.withheld
        if len(self.messages) > 1:
            details["strands"] = self.messages
        return details | ({"unloaded": True} if self.was_unloaded else {}) | self._details


class Writer:
    """Runs at most one reply at a time in each conversation."""

    def __init__(self, host: ModelHost, store: Store) -> None:
        self._host, self._store = host, store
        self._writings: dict[int, Writing] = {}
        self._lock = threading.Lock()

    def start(self, conversation: int, begin: Callable[[Model], Plan], request_id: object = None) -> Writing:
        """Start a reply.

        The caller knows its reply later by the `request_id`. Starting again with the same id begins no other.
        """
        with self._lock:
            latest = self.latest(conversation)
            if request_id and latest and latest.request_id == request_id and (latest.accepted or not latest.done):
                return latest
            self.require_idle(conversation)
            writing = Writing(self._host, self._store, begin, request_id)
            others = {key: each for key, each in self._writings.items() if key != conversation}
            old = [key for key, each in others.items() if each.done and each.is_saved][:-KEPT_WRITINGS]
            self._writings = {key: each for key, each in others.items() if key not in old} | {conversation: writing}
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

    def finish(self, conversation: int) -> None:
        """Stop, and wait until the reply is saved."""
        if writing := self.writing(conversation):
            writing.cancel()
            writing.join()

    def close(self, timeout: float = 5) -> None:
        """Stop every reply, and let each save what it has."""
        writings = list(self._writings.values())
        for writing in writings:
            writing.cancel()
        for writing in writings:
            writing.join(timeout)
