"""A target's sequence in the tokens of a draft model with another vocabulary, kept up as the sequence changes."""

from bisect import bisect_left
from typing import Final

import numpy as np
from numpy.typing import NDArray

from modules.engine.sequence import Sequence, common_length
from modules.engine.speculative.vocabulary_map import VocabularyMap

_LONGEST_WORD: Final = 16  # of the target's tokens, for scripts that have no spaces


class Translation:
    """Encodes the text a word at a time, as pre-tokenizers do. So a change costs only the words from there on."""

    def __init__(self, vocabularies: VocabularyMap) -> None:
        self._vocabularies = vocabularies
        self._target, self._draft = Sequence(()), Sequence(vocabularies.draft.bos)
        self._target_starts, self._draft_starts = [0], [self._draft.length]  # of each word

    def __call__(self, tokens: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the draft model's tokens for the target's. They are valid until the next call."""
        same = common_length(self._target.tokens, tokens)
        if not same == len(tokens) == self._target.length:
            word = max(bisect_left(self._target_starts, same) - 1, 0)  # the first new token may continue a word
            del self._target_starts[word + 1 :], self._draft_starts[word + 1 :]
            self._target.splice(same, tokens[same:])
            self._draft.splice(self._draft_starts[-1], self._encode(tokens[self._target_starts[-1] :].tolist()))
        return self._draft.tokens if self._draft.length else np.array([self._vocabularies.draft.blank])

    def _encode(self, tokens: list[int]) -> list[int]:
        """Encode from the start of the last known word, and note where the later ones start."""
        vocabularies, draft_start = self._vocabularies, self._draft_starts[-1]
        encoded: list[int] = []
        word: list[bytes] = []
        for position, token in enumerate(tokens, self._target_starts[-1]):
            control = vocabularies.controls.get(token)
            piece = vocabularies.target.piece(token) if control is None else b""
            if word and (control is not None or _starts_word(piece, len(word))):
                encoded += vocabularies.spell(b"".join(word))
                word = []
                self._target_starts.append(position)
                self._draft_starts.append(draft_start + len(encoded))
            encoded += control or ()
            word.append(piece)
        return [*encoded, *vocabularies.spell(b"".join(word))]


def _starts_word(piece: bytes, tokens_so_far: int) -> bool:
    if tokens_so_far >= _LONGEST_WORD:
        return not b"\x80" <= piece < b"\xc0" or tokens_so_far >= 2 * _LONGEST_WORD  # rather not inside a character
    return piece.startswith(b" ") and bool(piece[1:2].strip())
