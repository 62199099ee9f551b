"""`generate_reply`: the one loop behind every mode, API and back end."""

import time
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Self, cast

from modules.context import Fitted, Prompt, fit_prompt
from modules.engine.job import FinishReason, Job, Update
from modules.errors import TokenloomError
from modules.extensions import Hooks
from modules.extensions.output import ModifiedText
from modules.model import Model
from modules.settings import Settings
from modules.stopping import Stops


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
    dropped_tokens: int
    completion_tokens: int
    prompt_seconds: float
    completion_seconds: float

    @property
    def tokens_per_second(self) -> float:
        """The first token belongs to reading the prompt."""
        return (self.completion_tokens - 1) / self.completion_seconds if self.completion_seconds else 0.0


def generate_reply(
    model: Model,
    prompt_or_prompts: Prompt | Sequence[Prompt],
    *,
    extensions: Iterable[object] | Hooks = (),
    **settings: Any,
) -> "Generation":
    """Start writing, and return an iterator over the reply as it grows. Bad input raises here, before any work."""
    chosen = Settings.parse(settings)
    prompts = _as_list(prompt_or_prompts)
    if isinstance(extensions, Hooks):  # a chat has already run the hooks that shape its prompt
        hooks = extensions
    else:
        hooks = Hooks.of(extensions, chosen)
        chosen = hooks.modify_state()
        prompts = [hooks.modify_input(prompt) if isinstance(prompt, str) else prompt for prompt in prompts]
    return Generation(model, [fit_prompt(model, prompt, chosen) for prompt in prompts], chosen, hooks)


class Generation:
    """An iterator of Reply. Every prompt gets a final one. Dropping it, as leaving a loop does, cancels its jobs."""

    def __init__(self, model: Model, prompts: list[Fitted], settings: Settings, hooks: Hooks) -> None:
        self._model = model  # a model that nobody holds closes itself
        self._stream = settings.stream
        self._updates: SimpleQueue[Update] = SimpleQueue()
        self._error: TokenloomError | None = None
        self._jobs = [
            Job(index, prompt.tokens, prompt.budget, settings, model.tokenizer, self._updates.put)
            for index, prompt in enumerate(prompts)
        ]
        stops = Stops(settings.stops)
        self._open = {
            index: _Assembly(job, prompt, ModifiedText(hooks, stops))
            for index, (job, prompt) in enumerate(zip(self._jobs, prompts, strict=True))
        }
        weakref.finalize(self, _cancel, self._jobs)
        model.engine.submit(self._jobs)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Reply:
        while self._open:
            update = self._updates.get()
            if (assembly := self._open.get(update.index)) is None:
                continue
            reply = assembly.take(update, self._stream)
            if reply and reply.finish_reason:
                del self._open[update.index]
                self._error = self._error or assembly.error
            if reply:
                return reply
        error, self._error = self._error, None
        raise error or StopIteration

    def cancel(self) -> None:
        """End the replies where they are, from any thread. Each still gets its final Reply."""
        _cancel(self._jobs)

    def close(self) -> None:
        """Cancel, and give no more replies."""
        self.cancel()
        self._open.clear()

    def result(self) -> Reply:
        """Wait for the end, and return the last reply."""
        return deque(self, maxlen=1)[0]


class _Assembly:
    """Builds one job's replies from its updates, in the reader's thread."""

    def __init__(self, job: Job, prompt: Fitted, text: ModifiedText) -> None:
        self.error: TokenloomError | None = None
        self._job, self._prompt, self._text = job, prompt, text
        self._started = time.perf_counter()
        self._first_token_at: float | None = None
        self._given = 0

    def take(self, update: Update, stream: bool) -> Reply | None:
        text = self._text
        self._first_token_at = self._first_token_at or update.at
        reason = self._modify(update)
        if reason:
            self._job.cancel()
        elif not stream:
            return None
        delta = text.text[self._given :] if reason or not text.revisable else ""
        self._given += len(delta)
        return Reply(
            index=update.index,
            text=text.text,
            delta=delta,
            raw_text=text.raw,
            finish_reason=reason,
            stop_string=text.stop or update.stop_string,
            seed=self._job.sampler.seed,
            prompt_tokens=len(self._prompt.tokens),
            dropped_tokens=self._prompt.dropped,
            completion_tokens=update.written,
            prompt_seconds=self._first_token_at - self._started,
            completion_seconds=update.at - self._first_token_at,
        )

    def _modify(self, update: Update) -> FinishReason | None:
        text, self.error = self._text, update.error
        try:
            text.add(update.text)
            if text.stop is not None:
                self._job.cancel()  # before a slow modifier runs on the finished reply
            if text.stop is not None or update.finish_reason:
                text.finish()
        except TokenloomError as error:
            self.error = self.error or error
        if self.error:
            return "error"
        return "stop" if text.stop is not None else update.finish_reason


def _as_list(prompts: Prompt | Sequence[Prompt]) -> list[Prompt]:
    several = isinstance(prompts, list | tuple) and not any(isinstance(item, int) for item in prompts[:1])
    return cast("list[Prompt]", list(prompts) if several else [prompts])


def _cancel(jobs: Iterable[Job]) -> None:
    for job in jobs:
        job.cancel()
