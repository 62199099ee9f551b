"""One reply in the making. It owns its random numbers, samplers, filters, stop state and cancellation."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from traceback import clear_frames
from typing import NamedTuple, Protocol

from modules.core.events import FinishReason
from modules.core.stopping import StopMatcher
from modules.engine.decode_state import DecodeState
from modules.engine.logprobs import TokenLogprob
from modules.engine.sampling.sampler import Guesser
from modules.engine.sequence import Lane
from modules.errors import ModelError, TokenloomError, describe, is_out_of_memory
from modules.kernels.sampling_params import Draw


class Piece(NamedTuple):
    """What some tokens added. `text` is certain: it will not be taken back, and cannot become part of a stop."""

    text: str
    written: int
    logprobs: tuple[TokenLogprob, ...] = ()


@dataclass(frozen=True)
class Update:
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
    """What a caller holds of a job, local or remote. Only the last of its updates has a finish reason."""

    seed: int
    is_urgent: bool
    """Whether a person is waiting at the page, so that it goes before programs' jobs."""

    def cancel(self) -> None:
        """From any thread, at any time, and more than once."""


class Job(ABC):
    """Any thread may `cancel`. The rest is for the engine's thread."""

    takes_guesses = False

    def __init__(self, index: int, lane: Lane, draft: DecodeState, send: Callable[[Update], None]) -> None:
        self.lanes = [lane]
        self.seed = draft.sampler.seed
        self.cancelled = self.finished = self.is_urgent = False
        self.request = 0
        """The same for jobs that were submitted together."""
        self.kept_length = lane.length
        """The tokens of the prompt and of the reply without its stop."""
        self._index, self._send, self._budget = index, send, draft.budget
        self._prompt_tokens, self._scorer = len(lane.source) or lane.length, lane.scorer
        self._cached: int | None = None
        self._submitted_at = time.perf_counter()
        self._first_token_at: float | None = None

    def cancel(self) -> None:
        self.cancelled = True

    def note_reuse(self, tokens: int) -> None:
        if self._cached is None:
            self._cached = min(tokens, self.lanes[0].prompt_length)

    def prepare(self) -> None:
        """Before each step, also while the job waits."""
        if self.cancelled or not (self._budget or self._scorer):
            self._end("cancelled" if self.cancelled else "length")

    def guesser(self) -> Guesser | None:
        """None if guesses are of no use now."""
        return None

    def draws(self, width: int) -> Sequence[Draw]:
        """How a back end may choose the tokens of the coming pass. Empty if the job has to see the logits."""
        return ()

    def advance(self) -> None:
        """Every lane has its logits."""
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
        counts = (self._prompt_tokens, self._cached or 0)
        times = (first - self._submitted_at, now - first)
        scored = self._scorer.take() if self._scorer else ()
        stop, withheld = (matcher.stop, matcher.withheld) if matcher else (None, "")
        self._send(Update(self._index, piece, *counts, *times, reason, stop, error, scored, withheld))


def _explain(cause: BaseException) -> str:
    if is_out_of_memory(cause):
        return "The model ran out of memory. Use a shorter text, or lower --cache-size or --ctx-size."
    return f"The model failed: {describe(cause)}"
