"""The usual job: one token after another."""

from collections import deque
from collections.abc import Callable, Sequence

from modules.core.events import FinishReason
from modules.core.settings import Settings
from modules.engine.backtracking import Backtracker
from modules.engine.banned_phrases import Phrases
from modules.engine.decode_state import DecodeState
from modules.engine.job import Job, Piece, Update
from modules.engine.logprobs import TokenLogprob, describe_token, log_softmax
from modules.engine.sampling.sampler import Guesser
from modules.engine.sequence import Lane
from modules.errors import TokenloomError
from modules.kernels.sampling_params import FAILED, Draw


class SampledJob(Job):
    def __init__(
        self, index: int, lane: Lane, draft: DecodeState, settings: Settings, send: Callable[[Update], None]
    ) -> None:
        super().__init__(index, lane, draft, send)
        self._lane, self._draft, self._alternatives = lane, draft, settings.logprobs
        self._backtracker = Backtracker(Phrases(settings.banned_strings, settings.reply_so_far))
        self._forced: deque[int] = deque()
        self._begun = False
        self.takes_guesses = draft.budget > 1
        self._needs_logits = bool(draft.has_filters or settings.banned_strings or self._alternatives is not None)

    def prepare(self) -> None:
        super().prepare()
        if not self.finished and not self._begun and not self._scorer:
            self._begun = True
            if self._draft.is_complete:
                self._end("stop")
            self._write_forced()

    def guesser(self) -> Guesser | None:
        draft = self._draft
        if self._forced or not self.takes_guesses or (self._scorer and not draft.written):
            return None
        return Guesser(draft.sampler, draft.written, room=draft.budget - draft.written - 1)

    def draws(self, width: int) -> Sequence[Draw]:
        lane, draft = self._lane, self._draft
        if self._needs_logits or self._scorer:
            return ()
        return draft.sampler.draws(width, lane.tokens, draft.written, lane.guesses)

    def _take_drawn(self, token: int) -> None:
        if token == FAILED:  # the logits will tell why
            self._needs_logits = True
            self._lane.cut(self._lane.length)
        else:
            self._write(token, ())

    def _take_logits(self) -> None:
        lane, draft, logits = self._lane, self._draft, self._lane.logits
        assert logits is not None
        if isinstance(logits, int):
            self._take_drawn(logits)
            return
        logprobs = None if self._alternatives is None else log_softmax(logits)
        banned, token = self._backtracker.banned(draft), None
        if self._forced:
            token = self._forced.popleft()
        elif candidates := draft.candidates(logits, lane.tokens, banned):
            token = draft.sampler.choose(candidates, draft.written)
        if token is not None:
            self._write(token, describe_token(draft.tokenizer, logprobs, token, self._alternatives))
        elif banned and draft.is_constrained:
            self._go_back(self._backtracker.retreat(draft))
        else:
            self._end("stop")
        self._write_forced()

    def _write_forced(self) -> None:
        """Forced tokens need no logits, so the model reads them all in one pass, unless each is to be reported."""
        while not self.finished and not self.cancelled:
            self._forced = self._forced or deque(self._draft.forced())
            if not self._forced or self._alternatives is not None:
                return
            self._write(self._forced.popleft(), ())

    def _write(self, token: int, logprobs: tuple[TokenLogprob, ...]) -> None:
        draft = self._draft
        if earlier := self._backtracker.veto(draft, token):
            self._go_back(earlier)
            return
        self._lane.append(token)
        pieces = self._backtracker.accept(draft, token, lambda: Piece(draft.accept(token), draft.written, logprobs))
        if any(piece.text for piece in pieces) and (draft.text.is_clear or draft.text.stop is not None):
            self.kept_length = self._lane.length - (draft.text.stop is not None)
        if draft.ending:
            self._end(draft.ending, pieces=pieces)
        else:
            for piece in pieces:
                self._report(piece)

    def _go_back(self, draft: DecodeState) -> None:
        self._draft = draft
        self._forced.clear()
        self._lane.cut(self._lane.prompt_length + draft.written)

    def _end(self, reason: FinishReason, error: TokenloomError | None = None, pieces: Sequence[Piece] = ()) -> None:
        text = self._draft.text
        *earlier, last = [*pieces, *self._backtracker.release()] or [Piece("", self._draft.written)]
        for piece in earlier:
            self._report(piece)
        if text.stop is None:
            self.kept_length = self._lane.length
        self._report(last._replace(text=last.text + text.release(finished=True)), reason, text, error)
