"""The usual job: one token after another, taking some back when they spell a banned phrase."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from modules.engine.draft import Draft, FinishReason
from modules.engine.job import Job, Piece, Update
from modules.engine.lane import Lane
from modules.engine.logprobs import TokenLogprob, describe_token, log_softmax
from modules.engine.phrases import Phrases
from modules.errors import TokenloomError
from modules.settings import Settings


class _Held(NamedTuple):
    """A token that may be the start of a banned phrase."""

    token: int
    before: Draft
    piece: Piece


class SampledJob(Job):
    def __init__(
        self, index: int, lane: Lane, draft: Draft, settings: Settings, send: Callable[[Update], None]
    ) -> None:
        super().__init__(index, lane, draft, send)
        self._lane, self._draft, self._alternatives = lane, draft, settings.logprobs
        self._phrases = Phrases(settings.banned_strings)
        self._held: list[_Held] = []
        self._banned: dict[int, list[int]] = {}  # by position in the reply
        self._forced: deque[int] = deque()
        self._begun = False

    def prepare(self) -> None:
        super().prepare()
        if not self.finished and not self._begun and not self._scorer:
            self._begun = True
            self._write_forced()

    def _take_logits(self) -> None:
        lane, draft, logits = self._lane, self._draft, self._lane.logits
        assert logits is not None
        logprobs = None if self._alternatives is None else log_softmax(logits)
        if self._forced:
            token = self._forced.popleft()
        elif candidates := draft.candidates(logits, lane.tokens, self._banned.get(draft.written, ())):
            token = draft.sampler.choose(candidates, draft.written)
        else:
            return self._end("stop")
        self._write(token, describe_token(draft.tokenizer, logprobs, token, self._alternatives))
        return self._write_forced()

    def _write_forced(self) -> None:
        """Forced tokens need no logits, so the model reads them all in one pass, unless each is to be reported."""
        while not self.finished and not self.cancelled:
            self._forced = self._forced or deque(self._draft.forced())
            if not self._forced or self._alternatives is not None:
                return
            self._write(self._forced.popleft(), ())

    def _write(self, token: int, logprobs: tuple[TokenLogprob, ...]) -> None:
        draft, before = self._draft, None
        if self._phrases and token not in draft.tokenizer.ends:
            tokens = [*(held.token for held in self._held), token]
            match = self._phrases.match([draft.tokenizer.piece(each) for each in tokens])
            first = draft.written - len(self._held)
            # A token that came again although it is banned was forced, and then the constraint wins.
            for index in (index for span in match.found for index in span):
                if tokens[index] not in self._banned.get(first + index, ()):
                    return self._take_back(index, tokens[index])
            if match.pending:
                before = draft.copy()
        self._lane.append(token)
        piece = Piece(draft.accept(token), draft.written, logprobs)
        if piece.text and (draft.text.is_clear or draft.text.stop is not None):
            self.kept_length = self._lane.length - (draft.text.stop is not None)
        if draft.ending:
            return self._end(draft.ending, last=piece)
        if before:
            return self._held.append(_Held(token, before, piece))
        self._release()
        return self._report(piece)

    def _take_back(self, index: int, token: int) -> None:
        """Go back to where the token at `index` of those that are held was chosen, and ban it there."""
        if index < len(self._held):
            self._draft = self._held[index].before
            del self._held[index:]
        position = self._draft.written
        self._banned = {at: tokens for at, tokens in self._banned.items() if at <= position}
        self._banned.setdefault(position, []).append(token)
        self._forced.clear()
        self._lane.cut(self._lane.prompt_length + position)

    def _release(self) -> None:
        for held in self._held:
            self._report(held.piece)
        self._held.clear()

    def _end(self, reason: FinishReason, error: TokenloomError | None = None, last: Piece | None = None) -> None:
        self._release()
        text, last = self._draft.text, last or Piece("", self._draft.written)
        if text.stop is None:
            self.kept_length = self._lane.length
        self._report(last._replace(text=last.text + text.release(finished=True)), reason, text.stop, error)
