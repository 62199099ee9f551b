"""One reply in the making. It owns its random numbers, its stop state and its cancellation."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from modules.backends.contract import Logits, Tokenizer
from modules.engine.reply_text import ReplyText
from modules.engine.sampling import Sampler
from modules.errors import ModelError, TokenloomError, describe
from modules.settings import Settings

FinishReason = Literal["stop", "length", "cancelled", "error"]


@dataclass(frozen=True)
class Update:
    """What a token added. `text` is certain: nothing in it can still become a stop."""

    index: int
    text: str
    written: int
    at: float
    finish_reason: FinishReason | None = None
    stop_string: str | None = None
    error: TokenloomError | None = None


class Job:
    """Any thread may `cancel`. The rest is for the engine's thread."""

    def __init__(
        self,
        index: int,
        prompt: Sequence[int],
        budget: int,
        settings: Settings,
        tokenizer: Tokenizer,
        send: Callable[[Update], None],
    ) -> None:
        self.tokens = list(prompt)
        self.read = 0
        self.cancelled = False
        self.finished = False
        self.sampler = Sampler(settings, tokenizer)
        self._index, self._budget, self._ends, self._send = index, budget, tokenizer.ends, send
        self._written = 0
        self._text = ReplyText(tokenizer, settings)

    def cancel(self) -> None:
        self.cancelled = True

    def end_if_due(self) -> bool:
        """Whether the job ends without another token."""
        if self.cancelled or not self._budget:
            self._finish("cancelled" if self.cancelled else "length")
        return self.finished

    def advance(self, logits: Logits) -> None:
        token = self.sampler.choose(logits, self.tokens, self._written)
        self.tokens.append(token)
        self._written += 1
        if token not in self._ends:
            self._text.add(token)
        if token in self._ends or self._text.stop is not None:
            self._finish("stop")
        elif self._written == self._budget:
            self._finish("length")
        else:
            self._send(Update(self._index, self._text.release(), self._written, time.perf_counter()))

    def fail(self, cause: Exception) -> None:
        error = cause if isinstance(cause, TokenloomError) else ModelError(f"The model failed: {describe(cause)}")
        if error is not cause:
            error.__cause__ = cause
        self._finish("error", error)

    def _finish(self, reason: FinishReason, error: TokenloomError | None = None) -> None:
        self.finished = True
        text = self._text.release(finished=True)
        self._send(Update(self._index, text, self._written, time.perf_counter(), reason, self._text.stop, error))
