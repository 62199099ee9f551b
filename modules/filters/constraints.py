"""A job's filters, which are those that its settings ask for and the caller's own, and the check of its end."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Final

from modules.core.messages import END_THINK
from modules.core.settings import Settings
from modules.errors import InputError, ModelError
from modules.filters.filter import Filter
from modules.filters.filter_state import FilterState, trigger_of
from modules.filters.grammars import constraint_grammars
from modules.filters.guided import Guided, start_test
from modules.filters.prefix import ForcedPrefix
from modules.filters.resuming import constrained_part
from modules.filters.schemas import needs_check, require_fit
from modules.filters.vocabulary import Vocabulary
from modules.reply_formats.registry import ReplyFormat
from modules.reply_formats.reply_parser import parse_reply

_MOST_STARTS: Final = 2000


def start_filters(
    settings: Settings, filters: Sequence[Filter], vocabulary: Vocabulary, leading_space: bool
) -> list[FilterState]:
    """With `leading_space`, the reply's first token starts with a space that is not shown."""
    text = f" {settings.unwritten_prefix}" if leading_space else settings.unwritten_prefix
    prefix = vocabulary.spell(text, specials=True) if settings.unwritten_prefix else []
    if not vocabulary.ends.isdisjoint(prefix):
        raise InputError("forced_prefix holds the token that ends a reply.")
    states = [_constraint(name, settings, vocabulary, prefix, leading_space) for name in settings.constraints]
    states += [FilterState(filter, vocabulary, skip=len(prefix)) for filter in filters]
    if prefix:
        states.insert(0, FilterState(ForcedPrefix(prefix, heal=not states), vocabulary, tokens=len(prefix)))
    return states


def _constraint(
    name: str, settings: Settings, vocabulary: Vocabulary, prefix: list[int], leading_space: bool
) -> FilterState:
    trigger = settings.constraint_trigger
    if settings.reply_so_far and trigger_of(trigger) in settings.reply_so_far:
        grammars = constraint_grammars(settings)
        part = constrained_part(start_test(grammars, vocabulary), settings, vocabulary)
        guided = Guided(name, grammars, begun=vocabulary.spell(part))
    elif trigger:
        space = trigger.removeprefix(trigger_of(trigger))
        lead = rf"\s{{0,{len(space)}}}" if space else r"\n{0,2}"  # after its thinking, a model expects a blank line
        guided = Guided(name, constraint_grammars(settings, lead), trigger)
    else:
        grammars = constraint_grammars(settings, " " if leading_space else None)
        # A prefix that the constraint could have begun with counts towards it. Any other comes before it.
        if not prefix or start_test(grammars, vocabulary)(prefix):
            return FilterState(Guided(name, grammars), vocabulary)
        guided = Guided(name, constraint_grammars(settings))
    return FilterState(guided, vocabulary, skip=len(prefix))


def check_reply(text: str, settings: Settings) -> None:
    """Raise ModelError if a finished reply breaks a part of its schema that the grammar left out."""
    if not (settings.json_schema and needs_check(settings.json_schema)):
        return None
    text = settings.reply_so_far + text
    if any(block.calls for block in parse_reply(text, ReplyFormat.of(settings), finished=True).blocks):
        return None
    answer = text.split(trigger_of(settings.constraint_trigger) or END_THINK, 1)[-1]
    starts = (found.start() for found in re.finditer(r"^|[{\[\"]|(?<![\w.+-])[\w-]", answer))
    for start in islice(starts, _MOST_STARTS):  # a prefix may come before the value
        with suppress(ValueError):
            return require_fit(json.loads(answer[start:]), settings.json_schema, "The reply")
    raise ModelError("The reply is not the JSON that its schema asks for.")
