"""Fit a chat into a context: every system message, and as many of the newest turns as there is room for."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache
from typing import Final

from modules.core.messages import Message
from modules.core.settings import Settings
from modules.errors import ContextError
from modules.models.context_window import prompt_room

_DROPPED_TOGETHER: Final = 4  # exchanges, so that the prompt's start stays the same for the next few
_ESTIMATE_TOLERANCE: Final = 0.02


def fit_chat(
    turns: Sequence[Message],
    size: Callable[[list[Message]], int],
    limit: int,
    settings: Settings,
    weigh: Callable[[str], int] | None = None,
) -> tuple[list[Message], int]:
    """Return the messages that fit, and their size.

    The reply's budget shrinks before system or newest ones go.

    `weigh` quickly counts the tokens of a text. With it, a long prompt is usually written once, and not once a guess.
    """
    system = [index for index, turn in enumerate(turns) if turn.role == "system"]
    first = next((index for index, turn in enumerate(turns) if turn.role != "system"), 0)
    starts = [0, *(index for index, turn in enumerate(turns) if turn.role == "user" and index > first)]
    room = prompt_room(limit, settings)

    def keeping(exchanges: int) -> list[Message]:
        start = starts[-exchanges]
        return [*(turns[index] for index in system if index < start), *turns[start:]]

    def choose(measure: Callable[[int], float]) -> int:
        most = _most_that_fit(len(starts), lambda count: measure(count) <= room)
        return most - (most - len(starts)) % _DROPPED_TOGETHER if most >= 2 * _DROPPED_TOGETHER else most

    tokens = cache(lambda exchanges: size(keeping(exchanges)))
    if tokens(1) >= limit:
        advice = "Raise truncation_length" if limit == settings.truncation_length else "Shorten them"
        raise ContextError(
            f"The newest message, any reply so far and the system text come to {tokens(1):,} tokens, and the context "
            f"of {limit:,} must also hold what is to be written. {advice}."
        )
    if weigh and len(starts) > 2:

        @cache
        def texts(exchanges: int) -> int:
            return sum(weigh(turn.prompt_text) for turn in keeping(exchanges))

        def estimate(exchanges: int) -> float:
            return tokens(1) + texts(exchanges) - texts(1) + markup * (len(keeping(exchanges)) - len(keeping(1)))

        markup = (tokens(2) - tokens(1) - texts(2) + texts(1)) / (len(keeping(2)) - len(keeping(1)))  # of one turn
        kept = choose(estimate)
        if estimate(kept) - _ESTIMATE_TOLERANCE * room <= tokens(kept) <= room:
            return keeping(kept), tokens(kept)
    kept = choose(tokens)
    return keeping(kept), tokens(kept)


def _most_that_fit(total: int, fits: Callable[[int], bool]) -> int:
    """Return how many fit, at least 1. It searches from the newest, so the cost follows the context, not the chat."""
    low = 1
    while low < total and fits(high := min(4 * low, total)):
        low = high
    return low + bisect_left(range(low + 1, min(4 * low, total)), True, key=lambda count: not fits(count))
