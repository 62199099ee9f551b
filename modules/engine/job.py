"""A job generates one reply. It owns its random numbers, samplers, filters, stop state and cancellation."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from traceback import clear_frames
from typing import NamedTuple, Protocol

from modules.core.events import FinishReason
from modules.core.stopping import StopMatcher
from modules.engine.decode_state import DecodeState
from modules.engine.logprobs import TokenLogprob
from modules.engine.sampling.sampler import DraftSampler
from modules.engine.sequence import Sequence
from modules.errors import ModelError, TokenloomError, describe, is_out_of_memory
from modules.kernels.sampling_params import DeviceSamplingParams


class Piece(NamedTuple):
    """The output of some tokens. `text` is final: it will not be retracted, and cannot become part of a stop."""

    text: str
    generated: int
    """How many tokens the reply has so far."""
    logprobs: tuple[TokenLogprob, ...] = ()


@dataclass(frozen=True)
class Update:
    """What a job sends its caller: a piece of the reply, and the figures so far."""

    index: int
    piece: Piece
    prompt_tokens: int
    cached_tokens: int
    prompt_seconds: float
    completion_seconds: float
    finish_reason: FinishReason | None = None
    stop_string: str | None = None
    error: TokenloomError | None = None
    prompt_logprobs: tuple[TokenLogprob, ...] = ()
    withheld: str = ""


class Task(Protocol):
    """A caller's handle on a job, local or remote. Only the last of its updates has a finish reason."""

    seed: int
    is_urgent: bool
    """Whether a person is waiting at the page, so that it goes before programs' jobs."""

    @property
    def prefilled_share(self) -> float | None:
        """How much of the prompt that was not cached is computed. None after that, or if unknown. Thread-safe."""

    def cancel(self) -> None:
        """Ask the job to end. Thread-safe and idempotent."""


class Job(ABC):
    """The base of local jobs. Any thread may `cancel`, and the rest is for the engine's thread."""

    speculates = False

    def __init__(self, index: int, sequence: Sequence, state: DecodeState, send: Callable[[Update], None]) -> None:
        self.sequences, self._first_sequence = [sequence], sequence
        self.seed = state.sampler.seed
        self.cancelled = self.finished = self.is_urgent = False
        self.request = 0
        """The same for jobs that were submitted together."""
        self.kept_length = sequence.length
        """The tokens of the prompt and of the reply without its stop."""
        self._index, self._send, self._budget = index, send, state.budget
        self._prompt_tokens, self._scorer = len(sequence.source) or sequence.length, sequence.scorer
        self._cached: int | None = None
        self._prefill_start: int | None = None
        self._prefilled_by_other = 0
        self._submitted_at = time.perf_counter()
        self._first_token_at: float | None = None

    @property
    def prefilled_share(self) -> float | None:
        if self._first_token_at or self.finished:
            return None
        sequence, start = self._first_sequence, self._prefill_start or 0
        done = max(sequence.computed, self._prefilled_by_other) - start
        return min(max(done, 0) / max(sequence.prompt_length - start, 1), 1)

    def cancel(self) -> None:
        self.cancelled = True

    def note_cache_hit(self, tokens: int) -> None:
        if self._cached is None:
            self._cached = min(tokens, self.sequences[0].prompt_length)
            self.note_shared_prefill(self._cached)

    def note_shared_prefill(self, tokens: int) -> None:
        """Count as progress what another job has prefilled of this one's prompt."""
        self._prefilled_by_other = tokens
        if self._prefill_start is None:
            self._prefill_start = tokens

    def prepare(self) -> None:
        """Do what needs no logits. It is called before each step, also while the job waits."""
        if self.cancelled or not (self._budget or self._scorer):
            self._end("cancelled" if self.cancelled else "length")

    def draft_sampler(self) -> DraftSampler | None:
        """Return a sampler for its draft tokens, or None if speculation is of no use now."""
        return None

    def device_sampling(self, vocabulary_size: int) -> list[DeviceSamplingParams]:
        """Return sampling parameters for each row of the coming pass, or none if the job has to see the logits."""
        return []

    def advance(self) -> None:
        """Choose the next token. Every sequence must have its logits."""
        self._first_token_at = self._first_token_at or time.perf_counter()
        if self._budget:
            self._take_logits()
        else:
            self._end("length")

    def fail(self, cause: BaseException) -> None:
        error = cause if isinstance(cause, TokenloomError) else ModelError(_explain(cause))
        if error is not cause:
            error.__cause__ = cause
            clear_frames(cause.__traceback__)  # they hold the pass's tensors
        if not self.finished:
            self._end("error", error)

    @abstractmethod
    def _take_logits(self) -> None: ...

    @abstractmethod
    def _end(self, reason: FinishReason, error: TokenloomError | None = None) -> None:
        """Report what there is, as the final update."""

    def _report(
        self,
        piece: Piece,
        reason: FinishReason | None = None,
        matcher: StopMatcher | None = None,
        error: TokenloomError | None = None,
    ) -> None:
        now = time.perf_counter()
        first = self._first_token_at or now
        self.finished = reason is not None
        update = Update(
            index=self._index,
            piece=piece,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached or 0,
            prompt_seconds=first - self._submitted_at,
            completion_seconds=now - first,
            finish_reason=reason,
            stop_string=matcher.stop if matcher else None,
            error=error,
            prompt_logprobs=self._scorer.take() if self._scorer else (),
            withheld=matcher.withheld if matcher else "",
        )
        self._send(update)


def _explain(cause: BaseException) -> str:
    if is_out_of_memory(cause):
        return "The model ran out of memory. Use a shorter text, or lower --cache-size or --ctx-size."
    return f"The model failed: {describe(cause)}"
