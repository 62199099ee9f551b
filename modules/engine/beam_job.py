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
from modules.engine.sequence import Sequence
from modules.errors import TokenloomError


@dataclass(frozen=True)
class _Beam:
    state: DecodeState
    score: float = 0.0
    pieces: tuple[bytes, ...] = ()
    text: str = ""
    logprobs: tuple[TokenLogprob, ...] = ()


class BeamJob(Job):
    """A beam search. It reports once, at the end, because the best beam can change until then."""

    def __init__(
        self, index: int, sequence: Sequence, state: DecodeState, settings: Settings, send: Callable[[Update], None]
    ) -> None:
        super().__init__(index, sequence, state, send)
        self._settings = settings
        self._phrases = Phrases(settings.banned_strings, settings.reply_so_far)
        self._running = [_Beam(state)]  # one for each sequence
        self._finished: list[_Beam] = []

    def _take_logits(self) -> None:
        width = self._settings.num_beams
        chosen: list[tuple[int, int, _Beam]] = []
        for rank, (parent, token, beam) in enumerate(self._continuations()):
            if not beam.state.ending:
                chosen.append((parent, token, beam))
            elif rank < width:
                self._finished.append(beam)
            if len(chosen) == width or (rank >= width - 1 and beam.state.generated == self._budget):
                break
        self._finished = sorted(
            self._finished, key=lambda beam: -self._normalised_score(beam.score, beam.state.generated)
        )[:width]
        if not chosen or self._is_decided(chosen[0][2]):
            return self._end("stop")
        parents, self.sequences = self.sequences, []
        try:
            for parent, token, _ in chosen:
                self.sequences.append(parents[parent].fork())
                self.sequences[-1].append(token)
        finally:
            for sequence in parents:
                sequence.close()
        self._running = [beam for _, _, beam in chosen]
        return None

    def _continuations(self) -> Iterator[tuple[int, int, _Beam]]:
        """Yield (parent, token, beam), the best first. They are made lazily, as any number may meet a stop."""
        logprobs: list[Logits] = []
        options = []
        for parent, (sequence, beam) in enumerate(zip(self.sequences, self._running, strict=True)):
            assert isinstance(sequence.logits, np.ndarray)
            logprobs.append(log_softmax(sequence.logits))
            if candidates := beam.state.candidates(logprobs[-1].copy(), sequence.tokens):
                options.append((np.full(len(candidates), parent), candidates.ids, candidates.logits + beam.score))
        if not options:
            return
        parents, tokens, scores = map(np.concatenate, zip(*options, strict=True))
        with_phrase = []
        for index in _best_first(scores):
            parent, token = int(parents[index]), int(tokens[index])
            beam = self._running[parent]
            pieces = (*beam.pieces, beam.state.tokenizer.piece(token))
            option = (parent, token, float(scores[index]), pieces, logprobs[parent])
            if self._phrases and self._phrases.match(pieces, from_start=True).start is not None:
                with_phrase.append(option)
            else:
                yield self._extend(*option)
        if len(with_phrase) == len(scores):  # a constraint allows nothing else, and overrules the ban
            yield from (self._extend(*option) for option in with_phrase)

    def _extend(
        self, parent: int, token: int, score: float, pieces: tuple[bytes, ...], logprobs: Logits
    ) -> tuple[int, int, _Beam]:
        beam = self._running[parent]
        state = beam.state.copy()
        described = describe_token(state.tokenizer, logprobs, token, self._settings.logprobs)
        text = beam.text + state.accept(token)
        return (
            parent,
            token,
            _Beam(state=state, score=score, pieces=pieces, text=text, logprobs=beam.logprobs + described),
        )

    def _normalised_score(self, score: float, length: int) -> float:
        return float(score / length**self._settings.length_penalty)

    def _is_decided(self, best: _Beam) -> bool:
        settings = self._settings
        if len(self._finished) < settings.num_beams:
            return False
        may_grow = settings.early_stopping == "never" and settings.length_penalty > 0
        worst = self._finished[-1]
        reachable = self._normalised_score(best.score, self._budget if may_grow else best.state.generated)
        return settings.early_stopping is True or reachable <= self._normalised_score(
            worst.score, worst.state.generated
        )

    def _end(self, reason: FinishReason, error: TokenloomError | None = None) -> None:
        beam = (self._finished or self._running)[0] if reason == "stop" else self._running[0]
        state = beam.state
        piece = Piece(beam.text + state.text.release(finished=True), state.generated, beam.logprobs)
        self._report(piece, state.ending or reason, state.text, error)


def _best_first(scores: Logits, head: int = 256) -> Iterator[int]:
    """Yield indices by falling score. The rest are sorted only if the first `head` run out, which is rare."""
    order = np.argpartition(-scores, min(head, len(scores) - 1))
    for part in (order[:head], order[head:]):
        yield from part[np.lexsort((part, -scores[part]))].tolist()
