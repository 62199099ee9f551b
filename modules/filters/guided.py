"""A reply that follows a grammar, enforced by llguidance."""

import copy
import weakref
from collections.abc import Sequence
from typing import Final, Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from modules.errors import InputError
from modules.filters.filter import Filter
from modules.filters.vocabulary import Vocabulary

_SPECIAL: Final = b"\xff"  # llguidance's mark on a token that no grammar's text can match
_MOST_ITEMS: Final = 2_000_000  # a GBNF grammar is parsed a character at a time, which takes many


class _Tokens:
    """The vocabulary as llguidance takes it, with one made-up end token that stands for all of the model's own."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        specials = vocabulary.specials
        self.tokens = [_SPECIAL + p if t in specials or not p else p for t, p in enumerate(vocabulary.pieces)]
        self.eos_token_id = len(self.tokens)
        self.tokens.append(_SPECIAL + b"<end>")
        # The vocabulary keeps llguidance's tokenizer, which keeps this. The collector cannot see through that circle.
        self._vocabulary: Vocabulary = weakref.proxy(vocabulary)

    def __call__(self, text: str) -> list[int]:
        return self._vocabulary.spell(text)


class Guided(Filter):
    def __init__(self, setting: str, grammar: str, trigger: str | None = None, begun: Sequence[int] = ()) -> None:
        """`begun` are tokens that count towards the grammar, although the filter will not see them."""
        self._setting, self._grammar, self.trigger, self._begun = setting, grammar, trigger, list(begun)

    def start(self) -> None:
        self._matcher = self.new_matcher(self.vocabulary)
        if self._begun:
            self._matcher.consume_tokens(self._begun)
        self._check()

    def new_matcher(self, vocabulary: Vocabulary) -> LLMatcher:
        tokenizer = vocabulary.cached(_Tokens, lambda: LLTokenizer(TokenizerWrapper(_Tokens(vocabulary))))
        limits = LLParserLimits(step_max_items=_MOST_ITEMS, verbose_errors=False)
        return LLMatcher(tokenizer, self._grammar, log_level=0, limits=limits)

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
        self._check()
        mask = bits[: len(self.vocabulary.pieces)].view(np.bool_)
        mask[list(self.vocabulary.ends)] = self._matcher.is_accepting()
        return mask

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def forced(self) -> Sequence[int]:
        return self._matcher.compute_ff_tokens()

    def finished(self) -> bool:
        return self._matcher.is_stopped() and self._matcher.is_accepting()

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def _check(self) -> None:
        """llguidance never raises."""
        if self._matcher.is_error():
            problem = self._matcher.get_error().strip()
            if "cannot spell" in problem:  # our own error, wrapped in a Rust panic
                problem = "it needs a character that the model has no token for."
            elif problem.startswith("NoExtension"):
                problem = "no text can satisfy it."
            raise InputError(f"{self._setting}: {problem.removesuffix('<non-verbose/>').strip()}")
