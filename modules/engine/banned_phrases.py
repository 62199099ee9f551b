"""Find banned phrases in the text of some tokens, however it is split, and in any letter case."""

import codecs
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from modules.core.stopping import Stops


class Match(NamedTuple):
    start: int | None
    """If the last token completes a phrase, the token in which that began."""
    pending: bool
    """Whether the text ends in what could still become a phrase."""


class Phrases:
    def __init__(self, phrases: Sequence[str], so_far: str = "") -> None:
        """A phrase may begin in `so_far`, the text that the reply goes on from."""
        self._phrases = {phrase.casefold() for phrase in phrases}
        self._before = so_far[-max(map(len, self._phrases), default=1) :].casefold()
        self._starts = Stops(phrase + "\ud800" for phrase in self._phrases)  # a lone surrogate: matches stay partial

    def __bool__(self) -> bool:
        return bool(self._phrases)

    def match(self, pieces: Sequence[bytes], from_start: bool) -> Match:
        """Look for a phrase that the last piece completes. `from_start` means that the pieces begin the reply."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        texts = [decoder.decode(piece).casefold() for piece in pieces]
        before = self._before if from_start else ""
        text, new = before + "".join(texts), len(before) + sum(map(len, texts[:-1]))
        places = [at for phrase in self._phrases if (at := text.find(phrase, max(new - len(phrase) + 1, 0))) >= 0]
        start = bisect_right(list(accumulate(map(len, texts))), min(places) - len(before)) if places else None
        return Match(start=start, pending=bool(decoder.getstate()[0]) or self._starts.cut(text).length < len(text))
