"""Find banned phrases in the bytes of some tokens, however they are split, and in any case."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from modules.stopping import Stops


class Match(NamedTuple):
    found: list[range]
    """The tokens of each phrase that the last token completes."""
    pending: bool
    """Whether the text ends in what could still become a phrase."""


class Phrases:
    def __init__(self, phrases: Sequence[str]) -> None:
        # A token may end inside a character, so this works on bytes, which have a lower case only in ASCII.
        cases = (
            case for text in phrases for case in (text, text.lower(), text.upper(), text.title(), text.capitalize())
        )
        self._phrases = sorted({_fold(case.encode()) for case in cases})
        self._starts = Stops(phrase + "\u0100" for phrase in self._phrases)  # never complete: no byte reads as that

    def __bool__(self) -> bool:
        return bool(self._phrases)

    def match(self, pieces: Sequence[bytes]) -> Match:
        text, ends = _fold(b"".join(pieces)), list(accumulate(map(len, pieces)))
        new = len(text) - len(pieces[-1])
        places = ((text.find(phrase, max(new - len(phrase) + 1, 0)), len(phrase)) for phrase in self._phrases)
        found = [
            range(bisect_right(ends, at), bisect_left(ends, at + size) + 1) for at, size in sorted(places) if at >= 0
        ]
        return Match(found, self._starts.cut(text).length < len(text))


def _fold(data: bytes) -> str:
    return data.lower().decode("latin-1")
