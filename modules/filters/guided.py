"""A reply that follows a grammar, enforced by llguidance."""

import copy
import weakref
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Final, Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from modules.errors import InputError
from modules.filters.filter import Filter
from modules.filters.vocabulary import Vocabulary

_SPECIAL: Final = b"\xff"  # llguidance's mark on a token that no grammar's text can match
_MOST_ITEMS: Final = 2_000_000  # a GBNF grammar is parsed a character at a time, which takes many

StartTest = Callable[[list[int]], bool]
"""Says whether a reply that follows the grammars may begin with these tokens."""


class _Tokens:
    """The vocabulary as llguidance takes it, with one made-up end token that stands for all of the model's own."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        specials = vocabulary.specials
        self.tokens = [_SPECIAL + p if t in specials or not p else p for t, p in enumerate(vocabulary.pieces)]
        self.eos_token_id = len(self.tokens)
        self.tokens.append(_SPECIAL + b"<end>")
        # The vocabulary keeps llguidance's tokenizer, which keeps this. Python cannot collect a cycle through Rust.
        self._vocabulary: Vocabulary = weakref.proxy(vocabulary)

    def __call__(self, text: str) -> list[int]:
        return self._vocabulary.spell(text)


class Guided(Filter):
    """Allows what any of its grammars does.

    Each has its own matcher. In one grammar, llguidance's greedy lexer would commit to one of two that begin alike.
    """

    def __init__(
        self, setting: str, grammars: Sequence[str], trigger: str | None = None, begun: Sequence[int] = ()
    ) -> None:
        """`begun` are tokens that count towards the grammar, although the filter will not see them."""
        self._setting, self._grammars, self.trigger, self._begun = setting, grammars, trigger, list(begun)

    def start(self) -> None:
        self._matchers = new_matchers(self._grammars, self.vocabulary)
        self._check()
        if self._begun:
            self._consume(self._begun)

    def allowed(self) -> NDArray[np.bool_]:
        bitmask = reduce(np.bitwise_or, (np.frombuffer(each.compute_bitmask(), np.uint8) for each in self._matchers))
        self._check()
        mask = np.unpackbits(bitmask, bitorder="little")[: len(self.vocabulary.pieces)].view(np.bool_)
        mask[list(self.vocabulary.ends)] = any(each.is_accepting() for each in self._matchers)
        return mask

    def accept(self, token: int) -> None:
        self._consume([token])

    def forced(self) -> Sequence[int]:
        return self._matchers[0].compute_ff_tokens() if len(self._matchers) == 1 else ()

    def finished(self) -> bool:
        return all(each.is_stopped() and each.is_accepting() for each in self._matchers)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._matchers = [each.deep_copy() for each in self._matchers]
        return twin

    def _consume(self, tokens: list[int]) -> None:
        """Drop the grammars that refuse the tokens. If all do, one stays to say why."""
        self._matchers = [each for each in self._matchers if each.consume_tokens(tokens)] or self._matchers[:1]
        self._check()

    def _check(self) -> None:
        """Raise a matcher's error, which llguidance only records."""
        if failed := next((each for each in self._matchers if each.is_error()), None):
            problem = failed.get_error().strip()
            if "cannot spell" in problem:  # our own error, wrapped in a Rust panic
                problem = "it needs a character that the model has no token for."
            elif problem.startswith("NoExtension"):
                problem = "no text can satisfy it."
            raise InputError(f"{self._setting}: {problem.removesuffix('<non-verbose/>').strip()}")


def start_test(grammars: Sequence[str], vocabulary: Vocabulary) -> StartTest:
    matchers = new_matchers(grammars, vocabulary)
    return lambda tokens: any(each.validate_tokens(tokens) == len(tokens) for each in matchers)


def new_matchers(grammars: Sequence[str], vocabulary: Vocabulary) -> list[LLMatcher]:
    tokenizer = vocabulary.cached(_Tokens, lambda: LLTokenizer(TokenizerWrapper(_Tokens(vocabulary))))
    limits = LLParserLimits(step_max_items=_MOST_ITEMS, verbose_errors=False)
    return [LLMatcher(tokenizer, grammar, log_level=0, limits=limits) for grammar in grammars]
