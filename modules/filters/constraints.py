"""A job's filters: those that its settings ask for, and the caller's own."""

from collections.abc import Sequence

from modules.errors import InputError
from modules.filters.filter import Filter
from modules.filters.gate import Gate, trigger_of
from modules.filters.grammars import compile_grammar
from modules.filters.guided import Guided
from modules.filters.prefix import ForcedPrefix
from modules.filters.resuming import constrained_part
from modules.filters.vocabulary import Vocabulary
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
            grammar = compile_grammar(name, value)
            part = constrained_part(Guided(name, grammar).new_matcher(vocabulary), settings, vocabulary)
            gates.append(Gate(Guided(name, grammar, begun=vocabulary.spell(part)), vocabulary, skip=len(prefix)))
            continue
        if trigger:
            space = trigger.removeprefix(trigger_of(trigger))
            # After its thinking a model expects a blank line.
            lead = rf"\s{{0,{len(space)}}}" if space else r"\n{0,2}"
            gates.append(Gate(Guided(name, compile_grammar(name, value, lead), trigger), vocabulary, skip=len(prefix)))
            continue
        guided = Guided(name, compile_grammar(name, value, " " if leading_space else None))
        # A prefix that the constraint could have begun with counts towards it. Any other comes before it.
        if not prefix or guided.new_matcher(vocabulary).validate_tokens(prefix) == len(prefix):
            gates.append(Gate(guided, vocabulary))
        else:
            gates.append(Gate(Guided(name, compile_grammar(name, value)), vocabulary, skip=len(prefix)))
    gates += [Gate(filter, vocabulary, skip=len(prefix)) for filter in filters]
    if prefix:
        gates.insert(0, Gate(ForcedPrefix(prefix, heal=not gates), vocabulary, tokens=len(prefix)))
    return gates
