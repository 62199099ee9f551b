"""A job's filters: those that its settings ask for, and the caller's own."""

from collections.abc import Sequence
from typing import Any

from modules.errors import InputError
from modules.filters.filter import Filter
from modules.filters.gate import Gate, trigger_of
from modules.filters.grammars import compile_grammar
from modules.filters.guided import Guided
from modules.filters.prefix import ForcedPrefix
from modules.filters.vocabulary import Vocabulary
from modules.messages import END_THINK
from modules.settings import Settings


def open_gates(
    settings: Settings, filters: Sequence[Filter], vocabulary: Vocabulary, leading_space: bool
) -> list[Gate]:
    """With `leading_space`, the reply's first token starts with a space that is not shown."""
    text = " " * leading_space + settings.unwritten_prefix
    prefix = vocabulary.spell(text, specials=True) if settings.unwritten_prefix else []
    if not vocabulary.ends.isdisjoint(prefix):
        raise InputError("forced_prefix holds the token that ends a reply.")
    gates = []
    for name, value in settings.constraints.items():
        trigger = settings.constraint_trigger
        if settings.reply_so_far and trigger_of(trigger) in settings.reply_so_far:
            gates.append(Gate(_resumed(name, value, settings, vocabulary), vocabulary, skip=len(prefix)))
            continue
        if trigger:
            space = trigger.removeprefix(trigger_of(trigger))
            # After its thinking a model expects a blank line.
            lead = rf"\s{{0,{len(space)}}}" if space else r"\n{0,2}"
            gates.append(Gate(Guided(name, compile_grammar(name, value, lead), trigger), vocabulary, skip=len(prefix)))
            continue
        guided = Guided(name, compile_grammar(name, value, " " if leading_space else None))
        # A prefix that the constraint could have begun with counts towards it. Any other comes before it.
        if not prefix or guided.could_begin(prefix, vocabulary):
            gates.append(Gate(guided, vocabulary))
        else:
            gates.append(Gate(Guided(name, compile_grammar(name, value)), vocabulary, skip=len(prefix)))
    gates += [Gate(filter, vocabulary, skip=len(prefix)) for filter in filters]
    if prefix:
        gates.insert(0, Gate(ForcedPrefix(prefix, heal=not gates), vocabulary, tokens=len(prefix)))
    return gates


def _resumed(name: str, value: Any, settings: Settings, vocabulary: Vocabulary) -> Guided:
    """From where the constraint began: after its trigger, the thinking or the forced prefix. Else it begins anew."""
    grammar, text = compile_grammar(name, value), settings.reply_so_far + settings.unwritten_prefix
    text = text.partition(trigger)[2] if (trigger := trigger_of(settings.constraint_trigger)) else text
    for part in (text, text.removeprefix(settings.forced_prefix), text.rpartition(END_THINK)[2].lstrip()):
        if Guided(name, grammar).could_begin(tokens := vocabulary.spell(part), vocabulary):
            return Guided(name, grammar, begun=tokens)
    return Guided(name, grammar)
