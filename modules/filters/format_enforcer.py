"""An lm-format-enforcer parser as a filter. It needs `pip install lm-format-enforcer`."""

import copy
from collections.abc import Sequence
from typing import Any, Self

from lmformatenforcer.tokenenforcer import TokenEnforcer, TokenEnforcerTokenizerData

from modules.filters.filter import Filter
from modules.filters.vocabulary import Vocabulary


class FormatEnforcer(Filter):
    def __init__(self, parser: Any, trigger: str | None = None) -> None:
        self._parser, self.trigger = parser, trigger
        self._tokens: tuple[int, ...] = ()

    def start(self) -> None:
        data = self.vocabulary.cached(TokenEnforcerTokenizerData, lambda: _tokenizer_data(self.vocabulary))
        self._enforcer, self._end = TokenEnforcer(data, self._parser), data.eos_token_id
        self._next = self._ask()

    def allowed(self) -> list[int]:
        plain = [token for token in self._next if token != self._end]
        return [*plain, *(self.vocabulary.ends if len(plain) < len(self._next) else ())]

    def accept(self, token: int) -> None:
        self._tokens += (token,)
        self._next = self._ask()

    def finished(self) -> bool:
        return list(self._next) == [self._end]

    def copy(self) -> Self:
        return copy.copy(self)  # the enforcer keeps a state for every list of tokens that it has seen

    def _ask(self) -> Sequence[int]:
        allowed: Sequence[int] = self._enforcer.get_allowed_tokens(list(self._tokens)).allowed_tokens
        return allowed


def _tokenizer_data(vocabulary: Vocabulary) -> Any:
    pieces = vocabulary.pieces
    end = 2**31  # stands for the model's own ends, of which there may be none

    def decode(tokens: list[int]) -> str:
        return b"".join(pieces[token] for token in tokens).decode(errors="replace")

    # Its parsers read characters, so a token that is only part of one cannot be offered.
    texts = ((token, decode([token])) for token in range(len(pieces)) if token not in vocabulary.specials)
    plain = [(token, text, True) for token, text in texts if text and "\ufffd" not in text]
    return TokenEnforcerTokenizerData(plain, decode, end, False, len(pieces))
