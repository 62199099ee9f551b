"""A reply as callers get it, put together from a job's updates in the reader's thread."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from modules.core.events import Event, FinishReason
from modules.core.messages import Message, ToolCall
from modules.core.settings import Settings
from modules.engine.job import Task, Update
from modules.engine.logprobs import TokenLogprob
from modules.errors import TokenloomError
from modules.extensions.output import ModifiedText
from modules.filters.constraints import check_reply
from modules.models.model import Jobs


@dataclass(frozen=True)
class Reply:
    """A reply so far. docs/python.md describes the fields."""

    index: int
    text: str
    delta: str
    raw_text: str
    finish_reason: FinishReason | None
    stop_string: str | None
    seed: int
    prompt_tokens: int
    cached_tokens: int
    dropped_tokens: int
    completion_tokens: int
    prompt_seconds: float
    completion_seconds: float
    logprobs: tuple[TokenLogprob, ...]
    prompt_logprobs: tuple[TokenLogprob, ...]
    healed: str = ""
    withheld: str = ""
    events: tuple[Event, ...] = ()
    """In a chat: what is new since the last Reply."""
    message: Message | None = None
    """In a chat: the whole message so far, with any text that it went on from."""
    raw_message: Message | None = None
    """The same before output modifiers."""

    @property
    def reasoning(self) -> str:
        return self.message.reasoning if self.message else ""

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self.message.tool_calls if self.message else []

    @property
    def tokens_per_second(self) -> float:
        """The decode speed. The first token belongs to the prefill."""
        timed = self.completion_tokens > 1 and self.completion_seconds
        return (self.completion_tokens - 1) / self.completion_seconds if timed else 0.0


ReplyReader = Callable[[Reply], Reply]
"""Gets each Reply of one job in turn, and returns what the caller is to see."""


class ReplyBuilder:
    """Makes one job's replies from its updates, with the output modifiers applied."""

    def __init__(
        self, job: Task, jobs: Jobs, text: ModifiedText, settings: Settings, reader: ReplyReader | None
    ) -> None:
        self.job = job
        self.error: TokenloomError | None = None
        self._dropped, self._healed = jobs.dropped_tokens, jobs.healed
        self._text, self._settings, self._reader = text, settings, reader
        self._logprobs: list[TokenLogprob] = []
        self._prompt_logprobs: tuple[TokenLogprob, ...] = ()
        self._given = 0

    def take(self, update: Update) -> Reply | None:
        text = self._text
        self._logprobs += update.piece.logprobs
        self._prompt_logprobs += update.prompt_logprobs
        reason = self._modify(update)
        if reason:
            self.job.cancel()
        elif not self._settings.stream:
            return None
        delta = text.text[self._given :] if reason or not text.revisable else ""
        self._given += len(delta)
        reply = Reply(
            index=update.index,
            text=text.text,
            delta=delta,
            raw_text=text.raw,
            finish_reason=reason,
            stop_string=text.stop or update.stop_string,
            seed=self.job.seed,
            prompt_tokens=update.prompt_tokens,
            cached_tokens=update.cached_tokens,
            dropped_tokens=self._dropped,
            completion_tokens=update.piece.generated,
            prompt_seconds=update.prompt_seconds,
            completion_seconds=update.completion_seconds,
            logprobs=tuple(self._logprobs),
            prompt_logprobs=self._prompt_logprobs,
            healed=self._healed,
            withheld=text.withheld + update.withheld,
        )
        try:
            return self._reader(reply) if self._reader else reply
        except TokenloomError as error:
            self.error = self.error or error
            return replace(reply, finish_reason="error")

    def _modify(self, update: Update) -> FinishReason | None:
        text, self.error = self._text, update.error
        try:
            text.add(update.piece.text, update.piece.generated)
            if text.stop is not None:
                self.job.cancel()  # before a slow modifier runs on the finished reply
            if text.stop is not None or update.finish_reason:
                text.finish()
            if update.finish_reason == "stop" and not (text.stop or update.stop_string):
                check_reply(text.raw, self._settings)
        except TokenloomError as error:
            self.error = self.error or error
        if self.error:
            return "error"
        return "stop" if text.stop is not None else update.finish_reason
