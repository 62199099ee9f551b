"""From tokens to text that can be given out: whole characters only, and nothing that may yet be part of a stop."""

import codecs
import copy
from typing import Self

from modules.core.stopping import StopMatcher, StopRules
from modules.weights.tokenizers.contract import Tokenizer


class Detokenizer(StopMatcher):
    """An incremental detokenizer. An unfinished character at the reply's end is dropped."""

    def __init__(self, tokenizer: Tokenizer, rules: StopRules, leading_space: bool = False) -> None:
        """With `leading_space`, a space at the very start is the tokenizer's, and is dropped."""
        super().__init__(rules)
        self._strip = " " if leading_space else ""
        self._piece, self._specials = tokenizer.piece, tokenizer.specials
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._generated = 0

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._decoder = copy.copy(self._decoder)
        return twin

    def add_token(self, token: int) -> None:
        self._generated += 1
        is_special = token in self._specials
        if is_special and self._rules.hides_specials:
            text = self._piece(token).decode(errors="replace")
        elif text := self._decoder.decode(self._piece(token)):
            text, self._strip = text.removeprefix(self._strip), ""
        self.add(text, self._generated, is_special)
