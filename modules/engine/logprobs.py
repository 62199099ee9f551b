"""Log-probabilities, as the model gives them before any sampler or filter."""

import math
from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np

from modules.backends.contract import Logits
from modules.weights.tokenizers.contract import Tokenizer

_GROUPS: Final = 2048


class TokenLogprob(NamedTuple):
    id: int
    piece: bytes
    logprob: float
    top: tuple["TokenLogprob", ...] = ()
    """The likeliest tokens at its place, best first."""

    @property
    def text(self) -> str:
        return self.piece.decode(errors="replace")

    @property
    def spelling(self) -> str:
        """Its text, or OpenAI's spelling of a part of a character, so that such tokens stay apart as keys."""
        try:
            return self.piece.decode()
        except UnicodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.piece)


def log_softmax(logits: Logits) -> Logits:
    with np.errstate(invalid="ignore"):  # the sampler reports logits that are not numbers
        shifted: Logits = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def describe_token(
    tokenizer: Tokenizer, logprobs: Logits | None, token: int, alternatives: int | None
) -> tuple[TokenLogprob, ...]:
    """Return a token's entry with its top alternatives, or no entry if none was asked for."""
    if logprobs is None or alternatives is None:
        return ()
    best = _likeliest(logprobs, alternatives) if alternatives else []
    top = tuple(TokenLogprob(each, tokenizer.piece(each), float(logprobs[each])) for each in best)
    return (TokenLogprob(token, tokenizer.piece(token), float(logprobs[token]), top),)


def top_bound(values: Logits, count: int) -> np.float32:
    """Return a value that the highest `count` all reach, and few others do. It is one of some groups' maxima."""
    groups = min(max(_GROUPS, 4 * count), len(values))
    peaks = values[: len(values) // groups * groups].reshape(-1, groups).max(axis=0)
    return np.float32(np.sort(peaks)[-min(count, groups)])


def _likeliest(logprobs: Logits, count: int) -> list[int]:
    """Return the top tokens, best first."""
    above = np.flatnonzero(logprobs >= top_bound(logprobs, count))
    return list(above[np.argsort(-logprobs[above], kind="stable")[:count]].tolist())


class PromptScorer:
    """Collects the log-probability of each token of a prompt but the first, during prefill."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], alternatives: int) -> None:
        self._tokenizer, self._prompt, self._alternatives = tokenizer, prompt, alternatives
        self._entries = [TokenLogprob(prompt[0], tokenizer.piece(prompt[0]), math.nan)]
        self.scored = 0
        """How many positions' logits have been seen."""

    @property
    def is_done(self) -> bool:
        return self.scored >= len(self._prompt) - 1

    def add(self, position: int, rows: Logits) -> None:
        for row in rows[self.scored - position : len(self._prompt) - 1 - position]:
            self.scored += 1
            token = self._prompt[self.scored]
            self._entries += describe_token(self._tokenizer, log_softmax(row), token, self._alternatives)

    def take(self) -> tuple[TokenLogprob, ...]:
        """Return the entries that are new since the last call."""
        entries, self._entries = tuple(self._entries), []
        return entries
