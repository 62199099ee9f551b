"""Find where a constraint stands in a reply that is to go on."""

import re
from itertools import chain, islice
from typing import Final

from modules.core.messages import END_THINK, THINK
from modules.core.settings import Settings
from modules.errors import InputError
from modules.filters.filter_state import trigger_of
from modules.filters.grammars import constraint_grammars
from modules.filters.guided import StartTest, start_test
from modules.filters.vocabulary import Vocabulary

_START: Final = re.compile(r"^|\W|(?<!\w)\w")  # anywhere but inside a word
_MOST_STARTS, _MOST_WHOLE_TRIES = 2000, 16
_PRECHECK: Final = 12  # characters, which rule out nearly every start


def constrained_part(may_start: StartTest, settings: Settings, vocabulary: Vocabulary) -> str:
    """Return the longest end of the reply so far that its constraint could have written, after any free text."""

    def fits(part: str) -> bool:
        return may_start(vocabulary.spell(part))

    text = settings.reply_so_far + settings.unwritten_prefix
    text = text.split(trigger_of(settings.constraint_trigger) or END_THINK, 1)[-1]
    after_prefix = text.removeprefix(settings.forced_prefix).removeprefix(settings.forced_prefix.lstrip())
    places = (start.start() for start in islice(_START.finditer(text), 1, _MOST_STARTS))
    later = (text[place:] for place in places if fits(text[place : place + _PRECHECK]))
    parts = chain([text, after_prefix, f" {text}", f"\n{text}"], islice(later, _MOST_WHOLE_TRIES))  # a chat trims it
    return next(filter(fits, parts), "")


def require_allowed(settings: Settings, vocabulary: Vocabulary, kept: str, picked: str) -> None:
    """Raise if the constraint forbids a token that the user picks to follow the kept part of a reply."""
    is_waiting = trigger_of(settings.constraint_trigger) not in kept or (THINK in kept and END_THINK not in kept)
    if settings.constraints and not is_waiting and not settings.forced_prefix.startswith(kept + picked):
        may_start = start_test(constraint_grammars(settings), vocabulary)
        before, after = (
            constrained_part(may_start, settings.going_on(text), vocabulary) for text in (kept, kept + picked)
        )
        if (before or not kept) and not after.endswith(before + picked):
            raise InputError("The constraint does not allow that token here. Pick another, or remove the constraint.")
