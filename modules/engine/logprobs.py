"""How likely the model found a token, before any sampler or filter."""

from typing import NamedTuple

import numpy as np

from modules.backends.contract import Logits, Tokenizer


class TokenLogprob(NamedTuple):
    id: int
    piece: bytes
    logprob: float
    top: tuple["TokenLogprob", ...] = ()
    """The likeliest tokens at its place, best first."""

    @property
    def text(self) -> str:
        return self.piece.decode(errors="replace")


def log_softmax(logits: Logits) -> Logits:
    with np.errstate(invalid="ignore"):  # the sampler reports logits that are not numbers
        shifted: Logits = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def describe_token(
    tokenizer: Tokenizer, logprobs: Logits | None, token: int, alternatives: int | None
) -> tuple[TokenLogprob, ...]:
    """One entry, or none if they were not asked for."""
    if logprobs is None or alternatives is None:
        return ()
    count = min(alternatives, len(logprobs))
    best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    top = (TokenLogprob(each, tokenizer.piece(each), float(logprobs[each])) for each in best)
    ranked = tuple(sorted(top, key=lambda entry: -entry.logprob))
    return (TokenLogprob(token, tokenizer.piece(token), float(logprobs[token]), ranked),)
