"""A model's tokens as filters see them."""

import threading
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from typing import Any, Self, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from modules.weights.tokenizers.contract import Tokenizer
from modules.weights.tokenizers.rwkv import GreedyTokenizer

_T = TypeVar("_T")


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._cache: dict[Hashable, Any] = {}
        self._lock = threading.RLock()
        self.ends = tokenizer.ends
        self.specials = tokenizer.specials | tokenizer.ends

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @cached_property
    def pieces(self) -> list[bytes]:
        """The bytes of each id. One that is not used has none."""
        pieces = [b""] * (int(self.tokenizer.ids[-1]) + 1)
        for token in self.tokenizer.ids.tolist():
            pieces[token] = self.tokenizer.piece(token)
        return pieces

    def spell(self, text: str, specials: bool = False) -> list[int]:
        """Return tokens for exactly this text in the middle of a reply: the tokenizer's own, where those fit."""
        encode, data = self.tokenizer.encode, text.encode()
        # Some tokenizers put a space before what they encode.
        for attempt, skipped in ((text, 0), (text.removeprefix(" "), 0), (f"\n{text}", self._line_break_tokens)):
            tokens = encode(attempt)[skipped:]
            if b"".join(map(self.tokenizer.piece, tokens)) == data and (specials or self.specials.isdisjoint(tokens)):
                return tokens
        return self._greedy.encode(text)

    def checked(self, tokens: Iterable[int]) -> NDArray[np.int64]:
        ids = np.fromiter(tokens, np.int64)
        if len(unknown := ids[(ids < 0) | (ids > self.tokenizer.ids[-1])]):
            raise ValueError(f"the token id {unknown[0]} is not in the vocabulary")
        return ids

    def cached(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """Return a table that is slow to build, and is built once for all of this model's jobs."""
        with self._lock:
            if key not in self._cache:
                self._cache[key] = make()
            return cast(_T, self._cache[key])

    @cached_property
    def _line_break_tokens(self) -> int:
        return len(self.tokenizer.encode("\n"))

    @cached_property
    def _greedy(self) -> GreedyTokenizer:
        plain = {token: piece for token, piece in enumerate(self.pieces) if piece and token not in self.specials}
        return GreedyTokenizer("bytes", plain, self.ends)
