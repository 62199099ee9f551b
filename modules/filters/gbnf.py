"""GBNF to llguidance's Lark, with the same language.

llguidance's own conversion turns rules into lexemes, which match greedily. That loses strings: with `w ::= [a-z]+`,
`w "a"` would match nothing. Here a grammar is one lexeme if it is regular, and else each character is one.
"""

import re
from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any, Final

from llguidance import gbnf_to_lark as gbnf

from modules.core.limits import LONGEST_GBNF, require_at_most
from modules.errors import InputError

_WIDE_ESCAPE: Final = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)", re.DOTALL)
_CHARACTER: Final = re.compile(r"\\x[0-9a-fA-F]{2}|\\.|.", re.DOTALL)
_CONTROLS: Final = {"\\n": "\n", "\\r": "\r", "\\t": "\t"}


def gbnf_to_lark(text: str) -> str:
    require_at_most("it", len(text), LONGEST_GBNF, "characters")
    try:
        rules = gbnf.GrammarParser().parse(_WIDE_ESCAPE.sub(_narrow, text) + "\n")
    except (gbnf.GbnfToLarkError, IndexError, ValueError) as error:
        raise InputError(str(error)) from None
    if "root" not in rules:
        raise InputError("a GBNF grammar needs a rule named root")
    uses = {name: _references(rule.alternatives) for name, rule in rules.items()}
    for name, used in uses.items():
        if undefined := [each for each in used if each not in rules]:
            raise InputError(f"the rule {name} uses {min(undefined)}, which is not defined")
    kind = "r" if has_cycle(uses) else "R"
    names = {name: f"{kind}{index}" for index, name in enumerate(rules)}
    lines = [f"start: {names['root']}"]
    for name, rule in rules.items():
        try:
            lines.append(f"{names[name]}: {_write(rule.alternatives, names)}")
        except InputError as error:
            raise InputError(f"the rule {name} has {error}") from None
    return "\n".join(lines)


def has_cycle(uses: Mapping[str, set[str]]) -> bool:
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return True
    return False


def _narrow(escape: re.Match[str]) -> str:
    """Rewrite a `\\u` escape, which llguidance's parser garbles."""
    if digits := escape[1] or escape[2]:
        return f"\\x{int(digits, 16):02x}" if int(digits, 16) < 256 else chr(int(digits, 16))
    return escape[0]


def _references(node: Any) -> set[str]:
    if isinstance(node, gbnf.RuleRefNode):
        return {node.name}
    return {name for child in node.children() for name in _references(child)}


def _write(node: Any, names: Mapping[str, str]) -> str:
    match node:
        case gbnf.RuleRefNode():
            return names[node.name]
        case gbnf.LiteralNode():
            return "(" + (" ".join(f"/{_code(each)}/" for each in _CHARACTER.findall(node.value)) or '""') + ")"
        case gbnf.RegexNode(rx="."):
            return "/(?s:.)/"
        case gbnf.RegexNode():
            return f"/{_character_class(node.rx)}/"
        case gbnf.RepetitionNode(max_times=int(most)) if most < node.min_times:
            raise InputError(f"the backwards count {{{node.min_times},{most}}}")
        case gbnf.RepetitionNode(max_times=0):
            return '""'
        case gbnf.RepetitionNode():
            return (
                f"({_write(node.node, names)}){{{node.min_times},{'' if node.max_times is None else node.max_times}}}"
            )
    separator = " | " if isinstance(node, gbnf.AlternativeNode) else " "
    return "(" + (separator.join(_write(child, names) for child in node.children()) or '""') + ")"


def _character_class(text: str) -> str:
    """Write a class with every character as its code, because Rust's classes give `&&`, `--` and `~~` a meaning."""
    negated = text.startswith("[^")
    characters, parts, at = _CHARACTER.findall(text[2 if negated else 1 : -1]), [], 0
    while ahead := characters[at : at + 3]:
        taken = 3 if len(ahead) == 3 and ahead[1] == "-" else 1
        if _point(ahead[0]) > _point(ahead[taken - 1]):
            raise InputError(f"a backwards range in {text}")
        parts.append("-".join(map(_code, ahead[:taken:2])))
        at += taken
    return f"[{'^' if negated else ''}{''.join(parts)}]"


def _point(written: str) -> int:
    return int(written[2:], 16) if written.startswith("\\x") else ord(_CONTROLS.get(written, written[-1]))


def _code(written: str) -> str:
    return f"\\x{{{_point(written):x}}}"
