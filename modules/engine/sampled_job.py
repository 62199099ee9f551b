"""The usual job, which samples one token after another."""

from collections import deque
from collections.abc import Callable, Iterable

from modules.core.events import FinishReason
from modules.core.settings import Settings
from modules.engine.backtracking import Backtracker
from modules.engine.banned_phrases import Phrases
from modules.engine.decode_state import DecodeState
from modules.engine.job import Job, Piece, Update
from modules.engine.logprobs import TokenLogprob, describe_token, log_softmax
from modules.engine.sampling.sampler import DraftSampler
from modules.engine.sequence import Sequence
from modules.errors import TokenloomError
from modules.kernels.sampling_params import SAMPLING_FAILED, DeviceSamplingParams


class SampledJob(Job):
    def __init__(
        self, index: int, sequence: Sequence, state: DecodeState, settings: Settings, send: Callable[[Update], None]
    ) -> None:
        super().__init__(index, sequence, state, send)
        self._sequence, self._state, self._alternatives = sequence, state, settings.logprobs
        self._backtracker = Backtracker(Phrases(settings.banned_strings, settings.reply_so_far))
        self._forced: deque[int] = deque()
        self._begun = False
        self.speculates = state.budget > 1
        self._needs_logits = bool(state.has_filters or settings.banned_strings or self._alternatives is not None)

    def prepare(self) -> None:
        super().prepare()
        if not self.finished and not self._begun and not self._scorer:
            self._begun = True
            if self._state.is_complete:
                self._end("stop")
            self._append_forced()

    def draft_sampler(self) -> DraftSampler | None:
        state = self._state
        if self._forced or not self.speculates or (self._scorer and not state.generated):
            return None
        return DraftSampler(state.sampler, state.generated, max_tokens=state.budget - state.generated - 1)

    def device_sampling(self, vocabulary_size: int) -> list[DeviceSamplingParams]:
        sequence, state = self._sequence, self._state
        if self._needs_logits or self._scorer:
            return []
        return state.sampler.device_params(vocabulary_size, sequence.tokens, state.generated, sequence.draft_tokens)

    def _take_sampled(self, token: int) -> None:
        if token == SAMPLING_FAILED:  # fetch the logits, so that the error can name the cause
            self._needs_logits = True
            self._sequence.truncate(self._sequence.length)
        else:
            self._append(token, ())

    def _take_logits(self) -> None:
        sequence, state, logits = self._sequence, self._state, self._sequence.logits
        assert logits is not None
        if isinstance(logits, int):
            self._take_sampled(logits)
            return
        logprobs = None if self._alternatives is None else log_softmax(logits)
        banned, token = self._backtracker.banned(state), None
        if self._forced:
            token = self._forced.popleft()
        elif (candidates := state.candidates(logits, sequence.tokens, banned)) is not None:
            token = state.sampler.choose(candidates, state.generated)
        if token is not None:
            self._append(token, describe_token(state.tokenizer, logprobs, token, self._alternatives))
        elif banned and state.is_constrained:
            self._backtrack(self._backtracker.retreat(state))
        else:
            self._end("stop")
        self._append_forced()

    def _append_forced(self) -> None:
        """Append the tokens that a filter forces. They share one pass, unless their log-probabilities are wanted."""
        while not self.finished and not self.cancelled:
            self._forced = self._forced or deque(self._state.forced())
            if not self._forced or self._alternatives is not None:
                return
            self._append(self._forced.popleft(), ())

    def _append(self, token: int, logprobs: tuple[TokenLogprob, ...]) -> None:
        state = self._state
        if earlier := self._backtracker.veto(state, token):
            self._backtrack(earlier)
            return
        self._sequence.append(token)
        pieces = self._backtracker.accept(state, token, lambda: Piece(state.accept(token), state.generated, logprobs))
        has_stopped = state.text.stop is not None
        if any(piece.text for piece in pieces) and (state.text.is_clear or has_stopped):
            self.kept_length = self._sequence.length - int(has_stopped)
        if state.ending:
            self._end(state.ending, pieces=pieces)
        else:
            for piece in pieces:
                self._report(piece)

    def _backtrack(self, state: DecodeState) -> None:
        self._state = state
        self._forced.clear()
        self._sequence.truncate(self._sequence.prompt_length + state.generated)

    def _end(self, reason: FinishReason, error: TokenloomError | None = None, pieces: Iterable[Piece] = ()) -> None:
        text = self._state.text
        *earlier, last = [*pieces, *self._backtracker.release()] or [Piece("", self._state.generated)]
        for piece in earlier:
            self._report(piece)
        if text.stop is None:
            self.kept_length = self._sequence.length
        self._report(last._replace(text=last.text + text.release(finished=True)), reason, text, error)
