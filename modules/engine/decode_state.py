"""All that a reply's tokens have changed so far. It moves only on accepted tokens. Beams and backtracking copy it."""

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
        self, tokenizer: Tokenizer, sampler: Sampler, text: Detokenizer, gates: list[FilterState], budget: int
    ) -> None:
        self.tokenizer, self.sampler, self.text, self.budget = tokenizer, sampler, text, budget
        self._gates = gates
        self.written = 0
        self.ending: FinishReason | None = None

    @property
    def has_filters(self) -> bool:
        return bool(self._gates)

    @property
    def is_constrained(self) -> bool:
        return any(gate.is_open for gate in self._gates)

    @property
    def is_complete(self) -> bool:
        return any(gate.finished() for gate in self._gates)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin.sampler, twin.text = self.sampler.copy(), self.text.copy()
        twin._gates = [gate.copy() for gate in self._gates]
        return twin

    def forced(self) -> Sequence[int]:
        """Tokens that must come next. They skip the other filters, so only a filter that is alone can force any."""
        active = [gate for gate in self._gates if gate.is_open]
        return active[0].forced() if len(active) == 1 or (active and active[0].overrules) else ()

    def candidates(self, logits: Logits, tokens: NDArray[np.int64], banned: Sequence[int] = ()) -> Candidates | None:
        """What may come next, or None if bans leave nothing. Filters win over the settings' bans, not over `banned`."""
        self.sampler.mask_textless(logits)
        for gate in self._gates:
            gate.apply(logits, tokens)
            if gate.is_open and gate.overrules:
                break
        if self._gates and not logits.max() > -np.inf:
            raise InputError(
                "No token satisfies the constraints: they conflict, or the model cannot spell what they need."
            )
        logits[list(banned)] = -np.inf
        bans = list(self.sampler.bans(self.written))
        lifted = logits[bans]
        logits[bans] = -np.inf
        if (bans or banned) and logits.max() == -np.inf:
            if not self.is_constrained or lifted.max(initial=-np.inf) == -np.inf:
                return None
            logits[bans] = lifted
        return self.sampler.shape(logits, tokens, self.written)

    def accept(self, token: int) -> str:
        """Returns the text that became certain, and sets `ending` if the reply is over."""
        self.written += 1
        if token in self.tokenizer.ends:
            self.ending = "stop"
            return ""
        self.sampler.accept(token)
        self.text.add_token(token)
        for gate in self._gates:
            gate.accept(token)
        if self.text.stop is not None or self.is_complete:
            self.ending = "stop"
        elif self.written == self.budget:
            self.ending = "length"
        return self.text.release()
