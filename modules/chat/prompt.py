"""A chat's prompt: the system text, and as many of the newest turns as fit."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache
from typing import Final, NamedTuple

from modules.chat.formats import Turn
from modules.context import context_limit, prompt_room
from modules.errors import InputError
from modules.model import Model
from modules.settings import Settings

_DROPPED_TOGETHER: Final = 4  # exchanges, so that the prompt's start stays the same for the next few


class ChatPrompt(NamedTuple):
    tokens: list[int]
    dropped_messages: int


def fit_chat(
    model: Model, system: str, turns: Sequence[Turn], encode: Callable[[list[Turn]], list[int]], settings: Settings
) -> ChatPrompt:
    """The reply's budget shrinks before the system text or the newest message would be lost."""
    starts = [index for index, turn in enumerate(turns) if turn.role == "user" and index] if turns else []
    starts.insert(0, 0)

    @cache
    def keeping(exchanges: int) -> ChatPrompt:
        start = starts[-exchanges]
        return ChatPrompt(encode([*([Turn("system", system)] if system else []), *turns[start:]]), start)

    limit = context_limit(model, settings)
    if limit is None:
        return keeping(len(starts))
    if (shortest := len(keeping(1).tokens)) >= limit:
        advice = "Raise truncation_length" if limit == settings.truncation_length else "Shorten the message"
        raise InputError(
            f"This message and the character's text come to {shortest:,} tokens, and the context of {limit:,} must "
            f"also hold the reply. {advice}."
        )
    kept = _most_that_fit(len(starts), lambda count: len(keeping(count).tokens) <= prompt_room(limit, settings))
    extra = (kept - len(starts)) % _DROPPED_TOGETHER
    return keeping(kept - extra if kept >= 2 * _DROPPED_TOGETHER else kept)


def _most_that_fit(total: int, fits: Callable[[int], bool]) -> int:
    """At least 1. Searches up from the newest, so that the cost follows the context and not the whole chat."""
    low = 1
    while low < total and fits(high := min(4 * low, total)):
        low = high
    return low + bisect_left(range(low + 1, min(4 * low, total)), True, key=lambda count: not fits(count))
