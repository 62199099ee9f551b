"""Fit a prompt and its reply into a model's context. Nothing is cut unless the user asked, and never silently."""

import logging
import re
import reprlib
from collections.abc import Sequence
from typing import Final, NamedTuple

from modules.core.limits import LONGEST_PROMPT, require_at_most
from modules.core.settings import Settings
from modules.errors import ContextError, InputError
from modules.models.model import Model
from modules.weights.tokenizers.contract import Tokenizer

prompt_logger: Final = logging.getLogger("modules.prompts")

STRETCH: Final = 100_000  # characters, which a tokenizer reads in a moment
_OVERLAP: Final = 1000  # characters before a split, which show whether a token would span it
_WORD_END: Final = re.compile(r"(?<=\w)\W")


class Fitted(NamedTuple):
    tokens: list[int]
    dropped: int
    budget: int
    """The most tokens that the reply may have."""
    tail: Sequence[int] = ()
    """What healing took off the end of `tokens`."""


def context_limit(model: Model, settings: Settings) -> int | None:
    return min(filter(None, (model.context_size, settings.truncation_length)), default=None)


def prompt_room(limit: int, settings: Settings) -> int:
    """How long a prompt may stay when something has to go. The reply never takes more than half."""
    return limit - max(min(settings.max_new_tokens, limit // 2), 1)


def require_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeError as error:
        raise InputError(f"The text holds half of a surrogate pair: {error}.") from None
    return text


def require_chance_to_fit(model: Model, text: str, limit: int | None) -> None:
    """Refuse a huge text from its start. Tokenizing all of it would take seconds, and a hundred bytes a character."""
    require_at_most("The prompt", len(text), LONGEST_PROMPT, "characters")
    if limit and model.vocabulary:
        tokens = 0
        for end in range(STRETCH, len(text), STRETCH):
            tokens += len(model.vocabulary.tokenizer.encode(require_text(text[end - STRETCH : end])))
            if tokens > 2 * limit:
                raise ContextError(
                    f"The prompt has about {tokens * len(text) // end:,} tokens, and the context of {limit:,} must "
                    "also hold the reply. Shorten it."
                )


def with_bos(tokenizer: Tokenizer, tokens: list[int], settings: Settings) -> list[int]:
    """At most one BOS, whether the text, its template or the tokenizer supplies it."""
    bos, start = list(tokenizer.bos), 0
    while bos and tokens[start : start + len(bos)] == bos:
        start += len(bos)
    return (bos if start or settings.add_bos_token else []) + tokens[start:]


def log_prompt(prompt: object) -> None:
    prompt_logger.debug("The prompt:\n%s\n", prompt)


def fit_tokens(
    tokens: list[int], bos: list[int], limit: int | None, settings: Settings, decoder_start: int = 0
) -> Fitted:
    if limit is None:
        return Fitted(tokens, 0, settings.max_new_tokens)
    dropped = 0
    if settings.truncation_length:
        kept = len(bos) if tokens[: len(bos)] == bos else 0
        dropped = max(len(tokens) - max(prompt_room(limit, settings), kept + 1), 0)
        del tokens[kept : kept + dropped]
    if len(tokens) >= limit:
        advice = "Raise truncation_length" if dropped else "Shorten it, or set truncation_length to drop its start"
        raise ContextError(
            f"The prompt has {len(tokens) + dropped:,} tokens, and the context of {limit:,} must also hold the reply. "
            f"{advice}."
        )
    return Fitted(tokens, dropped, min(settings.max_new_tokens, limit - (decoder_start or len(tokens))))


def encode_prompt(tokenizer: Tokenizer, prompt: object, settings: Settings) -> list[int]:
    if isinstance(prompt, str):
        require_at_most("The prompt", len(prompt), LONGEST_PROMPT, "characters")
        return with_bos(tokenizer, encode_text(tokenizer, require_text(prompt)), settings)
    if not isinstance(prompt, list | tuple) or not all(type(token) is int for token in prompt):
        raise InputError(f"prompt should be text or a list of token ids, not {reprlib.repr(prompt)}.")
    if strangers := [token for token in prompt if not 0 <= token <= tokenizer.ids[-1]]:
        raise InputError(f"prompt: the token id {strangers[0]} is not in the model's vocabulary.")
    return list(prompt)


def encode_text(tokenizer: Tokenizer, text: str) -> list[int]:
    """Encode a long text a stretch at a time, as a tokenizer takes a hundred bytes a character while it works."""
    tokens: list[int] = []
    start, overlap = 0, 0  # each stretch begins with the end of the one before, whose tokens it leaves out
    for place in range(STRETCH, len(text) - _OVERLAP, STRETCH):
        if not (found := _WORD_END.search(text, place, place + _OVERLAP)):
            continue
        split = found.start()
        before, across = (tokenizer.encode(text[split - _OVERLAP : end]) for end in (split, split + _OVERLAP))
        if across[: len(before)] == before:
            tokens += tokenizer.encode(text[start:split])[overlap:]
            start, overlap = split - _OVERLAP, len(before)
    return tokens + tokenizer.encode(text[start:])[overlap:]
