"""Token healing: take back a prompt's last tokens, so that the model can finish a word as it would have spelled it."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import takewhile
from typing import Final

from modules.core.stopping import StopRules
from modules.engine.decode_state import DecodeState
from modules.engine.detokenizer import Detokenizer
from modules.filters import Filter, Vocabulary
from modules.weights.tokenizers.contract import Tokenizer

_MOST_TAKEN_BACK: Final = 4


def healable_tail(vocabulary: Vocabulary, tokens: Sequence[int]) -> list[int]:
    """Return the longest end of a prompt that some other token begins with."""
    tail: list[int] = []
    for token in reversed(tokens[1:][-_MOST_TAKEN_BACK:]):
        if token in vocabulary.specials or not _is_text(vocabulary.pieces[token]):
            break
        tail.insert(0, token)
    while tail and _beginning_with(vocabulary, tail) in ([], tail):
        del tail[0]
    return tail


class HealingFilter(Filter):
    """Forces the tail to be generated again: token by token, or the rest of it as the start of a longer token."""

    def __init__(self, tail: Sequence[int]) -> None:
        self._tail = list(tail)

    def allowed(self) -> list[int] | None:
        return [self._tail[0], *_beginning_with(self.vocabulary, self._tail)] if self._tail else None

    def accept(self, token: int) -> None:
        self._tail = self._tail[1:] if self._tail[:1] == [token] else []


class HealedDetokenizer(Detokenizer):
    """Leaves out the tail, which belongs to the prompt: it is no part of the reply, and no stop matches in it."""

    def __init__(self, tokenizer: Tokenizer, rules: StopRules, tail: bytes) -> None:
        super().__init__(tokenizer, rules)
        self._prompt_tail = tail

    def is_in_tail(self, token: int) -> bool:
        return bool(self._prompt_tail) and self._prompt_tail.startswith(self._piece(token))

    def add_token(self, token: int) -> None:
        if self.is_in_tail(token):
            self._prompt_tail = self._prompt_tail.removeprefix(self._piece(token))
            return
        if self._prompt_tail:
            self._strip, self._prompt_tail = self._prompt_tail.decode(), b""
        super().add_token(token)


class HealedDecodeState(DecodeState):
    text: HealedDetokenizer

    def accept(self, token: int) -> str:
        self.budget += self.text.is_in_tail(token)  # it adds nothing to the reply
        return super().accept(token)


def _beginning_with(vocabulary: Vocabulary, tokens: Sequence[int]) -> list[int]:
    def in_order() -> list[tuple[bytes, int]]:
        return sorted((piece, token) for token, piece in enumerate(pieces) if token not in vocabulary.specials)

    pieces = vocabulary.pieces
    start, ordered = b"".join(pieces[token] for token in tokens), vocabulary.cached("pieces in order", in_order)
    following = (ordered[at] for at in range(bisect_left(ordered, (start, 0)), len(ordered)))
    return [token for _, token in takewhile(lambda pair: pair[0].startswith(start), following)]


def _is_text(piece: bytes) -> bool:
    return bool(piece) and piece.decode(errors="ignore").encode() == piece
