"""A reply's sampler, filter and detokenizer state. Only accepted tokens change it. Beams and backtracking copy it."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from modules.backends.contract import Logits
from modules.core.events import FinishReason
from modules.engine.detokenizer import Detokenizer
from modules.engine.sampling.candidates import Candidates
from modules.engine.sampling.sampler import Sampler
from modules.errors import InputError
from modules.filters.filter_state import FilterState
from modules.weights.tokenizers.contract import Tokenizer


class DecodeState:
    def __init__(
        self, tokenizer: Tokenizer, sampler: Sampler, text: Detokenizer, filters: list[FilterState], budget: int
    ) -> None:
        self.tokenizer, self.sampler, self.text, self.budget = tokenizer, sampler, text, budget
        self._filters = filters
        self.generated = 0
        self.ending: FinishReason | None = None

    @property
    def has_filters(self) -> bool:
        return bool(self._filters)

    @property
    def is_constrained(self) -> bool:
        return any(filter.is_active for filter in self._filters)

    @property
    def is_complete(self) -> bool:
        return any(filter.finished() for filter in self._filters)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin.sampler, twin.text = self.sampler.copy(), self.text.copy()
        twin._filters = [filter.copy() for filter in self._filters]
        return twin

    def forced(self) -> Sequence[int]:
        """Return the tokens that must come next. They bypass other filters, so only a sole filter can force any."""
        active = [filter for filter in self._filters if filter.is_active]
        return active[0].forced() if len(active) == 1 or (active and active[0].overrules) else ()

    def candidates(self, logits: Logits, tokens: NDArray[np.int64], banned: Sequence[int] = ()) -> Candidates | None:
        """Return what may come next, or None if all is banned. Filters overrule the settings' bans, not `banned`."""
        self.sampler.mask_textless(logits)
        for filter in self._filters:
            filter.apply(logits, tokens)
            if filter.is_active and filter.overrules:
                break
        if self._filters and not logits.max() > -np.inf:
            raise InputError(
                "No token satisfies the constraints: they conflict, or the model cannot spell what they need."
            )
        bans = list(self.sampler.bans(self.generated))
        if bans or banned:
            logits[list(banned)] = -np.inf
            unbanned = logits[bans]
            logits[bans] = -np.inf
            if logits.max() == -np.inf:
                if not self.is_constrained or unbanned.max(initial=-np.inf) == -np.inf:
                    return None
                logits[bans] = unbanned
        return self.sampler.process(logits, tokens, self.generated)

    def accept(self, token: int) -> str:
        """Add a token, and return the text that became final. Sets `ending` if the reply is over."""
        self.generated += 1
        if token in self.tokenizer.ends:
            self.ending = "stop"
            return ""
        self.sampler.accept(token)
        self.text.add_token(token)
        for filter in self._filters:
            filter.accept(token)
        if self.text.stop is not None or self.is_complete:
            self.ending = "stop"
        elif self.generated == self.budget:
            self.ending = "length"
        return self.text.release()
