"""Find left recursion in a GBNF grammar. llama.cpp would only log it, and generate with no grammar at all."""

from collections.abc import Mapping

from llguidance import gbnf_to_lark as gbnf

from modules.filters.gbnf import has_cycle


def is_left_recursive(grammar: str) -> bool:
    """Whether a rule can begin with itself. The grammar must be valid."""
    rules = {name: rule.alternatives for name, rule in gbnf.GrammarParser().parse(grammar + "\n").items()}
    empty = dict.fromkeys(rules, False)
    while (grown := {name: _start(node, empty)[1] for name, node in rules.items()}) != empty:
        empty = grown
    return has_cycle({name: _start(node, empty)[0] for name, node in rules.items()})


def _start(node: gbnf.ASTNode, empty: Mapping[str, bool]) -> tuple[set[str], bool]:
    """Return the rules that a node can begin with, and whether it is nullable."""
    match node:
        case gbnf.RuleRefNode():
            return {node.name}, empty[node.name]
        case gbnf.LiteralNode():
            return set(), not node.value
        case gbnf.RegexNode():
            return set(), False
        case gbnf.RepetitionNode():
            names, is_empty = _start(node.node, empty)
            return names, is_empty or not node.min_times
    starts = [_start(child, empty) for child in node.children()]
    nullable = [is_empty for _, is_empty in starts]
    is_choice = isinstance(node, gbnf.AlternativeNode)
    reached = starts if is_choice or all(nullable) else starts[: nullable.index(False) + 1]
    return {name for names, _ in reached for name in names}, (any if is_choice else all)(nullable)
