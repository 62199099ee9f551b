"""From tokens to text that can be given out: whole characters only, and nothing that may yet be part of a stop."""

import codecs
import copy
from typing import Self

from modules.backends.contract import Tokenizer
from modules.settings import Settings
from modules.stopping import Cut, Stops


class ReplyText:
    """Stops are matched twice: with the special tokens in the text, and with them hidden, as the user gets it."""

    def __init__(self, tokenizer: Tokenizer, settings: Settings, leading_space: bool = False) -> None:
        """With `leading_space`, a space at the very start is the tokenizer's, and is dropped."""
        self._strip = " " * leading_space
        self._piece = tokenizer.piece
        self._hidden = tokenizer.specials if settings.skip_special_tokens else frozenset()
        self._stops = Stops(settings.stops)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._full_tail = ""  # the held-back end of the text with special tokens in it
        self._is_shown: list[bool] = []  # for each character of that
        self._shown_tail = ""  # all that is not yet released, without them
        self._cut = Cut(0)

    @property
    def stop(self) -> str | None:
        return self._cut.stop

    @property
    def is_clear(self) -> bool:
        """Whether nothing is held back."""
        return not self._shown_tail

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._decoder, twin._is_shown = copy.copy(self._decoder), list(self._is_shown)
        return twin

    def add(self, token: int) -> None:
        shown = token not in self._hidden
        text = self._decoder.decode(self._piece(token)) if shown else self._piece(token).decode(errors="replace")
        if shown and text:
            text, self._strip = text.removeprefix(self._strip), ""
        self._full_tail += text
        self._is_shown += [shown] * len(text)
        if shown:
            self._shown_tail += text
        full = self._stops.cut(self._full_tail)
        self._full_tail, self._is_shown = self._full_tail[full.length :], self._is_shown[full.length :]
        cuts = [Cut(len(self._shown_tail) - sum(self._is_shown), full.stop), self._stops.cut(self._shown_tail)]
        self._cut = min(cuts, key=lambda cut: (cut.stop is None, cut.length))

    def release(self, *, finished: bool = False) -> str:
        """The text that has become certain since the last call. An unfinished character at the end is dropped."""
        length = len(self._shown_tail) if finished and self.stop is None else self._cut.length
        text, self._shown_tail = self._shown_tail[:length], self._shown_tail[length:]
        self._cut = Cut(0, self.stop)
        return text
