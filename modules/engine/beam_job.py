"""Beam search, scored as in transformers. A beam that meets a stop is finished and competes as such."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from modules.backends.contract import Logits
from modules.core.events import FinishReason
from modules.core.settings import Settings
from modules.engine.banned_phrases import Phrases
from modules.engine.decode_state import DecodeState
from modules.engine.job import Job, Piece, Update
from modules.engine.logprobs import TokenLogprob, describe_token, log_softmax
from modules.engine.sequence import Lane
from modules.errors import TokenloomError


@dataclass(frozen=True)
class _Beam:
    draft: DecodeState
    score: float = 0.0
    pieces: tuple[bytes, ...] = ()
    text: str = ""
    logprobs: tuple[TokenLogprob, ...] = ()


class BeamJob(Job):
    """It reports once, at the end, because the best beam can change until then."""

    def __init__(
        self, index: int, lane: Lane, draft: DecodeState, settings: Settings, send: Callable[[Update], None]
    ) -> None:
        super().__init__(index, lane, draft, send)
        self._settings = settings
        self._phrases = Phrases(settings.banned_strings, settings.reply_so_far)
        self._running = [_Beam(draft)]  # one for each lane
        self._finished: list[_Beam] = []

    def _take_logits(self) -> None:
        width = self._settings.num_beams
        chosen: list[tuple[int, int, _Beam]] = []
        for rank, (parent, token, beam) in enumerate(self._continuations()):
            if not beam.draft.ending:
                chosen.append((parent, token, beam))
            elif rank < width:
                self._finished.append(beam)
            if len(chosen) == width or (rank >= width - 1 and beam.draft.written == self._budget):
                break
        self._finished = sorted(self._finished, key=lambda beam: -self._merit(beam.score, beam.draft.written))[:width]
        if not chosen or self._is_decided(chosen[0][2]):
            return self._end("stop")
        parents, self.lanes = self.lanes, []
        try:
            for parent, token, _ in chosen:
                self.lanes.append(parents[parent].fork())
                self.lanes[-1].append(token)
        finally:
            for lane in parents:
                lane.close()
        self._running = [beam for _, _, beam in chosen]
        return None

    def _continuations(self) -> Iterator[tuple[int, int, _Beam]]:
        """(parent, token, beam), the best first. They are made as needed, as any number may meet a stop."""
        logprobs: list[Logits] = []
        options = []
        for parent, (lane, beam) in enumerate(zip(self.lanes, self._running, strict=True)):
            assert isinstance(lane.logits, np.ndarray)
            logprobs.append(log_softmax(lane.logits))
            if candidates := beam.draft.candidates(logprobs[-1].copy(), lane.tokens):
                options.append((np.full(len(candidates), parent), candidates.ids, candidates.logits + beam.score))
        if not options:
            return
        parents, tokens, scores = map(np.concatenate, zip(*options, strict=True))
        spoiled = []
        for index in _best_first(scores):
            parent, token = int(parents[index]), int(tokens[index])
            beam = self._running[parent]
            pieces = (*beam.pieces, beam.draft.tokenizer.piece(token))
            option = (parent, token, float(scores[index]), pieces, logprobs[parent])
            if self._phrases and self._phrases.match(pieces, from_start=True).start is not None:
                spoiled.append(option)
            else:
                yield self._extend(*option)
        if len(spoiled) == len(scores):  # a constraint left nothing else, and wins
            yield from (self._extend(*option) for option in spoiled)

    def _extend(
        self, parent: int, token: int, score: float, pieces: tuple[bytes, ...], logprobs: Logits
    ) -> tuple[int, int, _Beam]:
        beam = self._running[parent]
        draft = beam.draft.copy()
        described = describe_token(draft.tokenizer, logprobs, token, self._settings.logprobs)
        return parent, token, _Beam(draft, score, pieces, beam.text + draft.accept(token), beam.logprobs + described)

    def _merit(self, score: float, length: int) -> float:
        return float(score / length**self._settings.length_penalty)

    def _is_decided(self, best: _Beam) -> bool:
        settings = self._settings
        if len(self._finished) < settings.num_beams:
            return False
        hopeful = settings.early_stopping == "never" and settings.length_penalty > 0
        worst = self._finished[-1]
        reachable = self._merit(best.score, self._budget if hopeful else best.draft.written)
        return settings.early_stopping is True or reachable <= self._merit(worst.score, worst.draft.written)

    def _end(self, reason: FinishReason, error: TokenloomError | None = None) -> None:
        beam = (self._finished or self._running)[0] if reason == "stop" else self._running[0]
        draft = beam.draft
        piece = Piece(beam.text + draft.text.release(finished=True), draft.written, beam.logprobs)
        self._report(piece, draft.ending or reason, draft.text, error)


def _best_first(scores: Logits, head: int = 256) -> Iterator[int]:
    """Sorting a whole vocabulary is slow, and the first few are nearly always enough."""
    order = np.argpartition(-scores, min(head, len(scores) - 1))
    for part in (order[:head], order[head:]):
        yield from part[np.lexsort((part, -scores[part]))].tolist()
