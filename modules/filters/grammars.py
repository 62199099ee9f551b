"""The settings `choices`, `regex`, `json_schema` and `grammar_string` as llguidance grammars."""

import json
import re
from itertools import islice
from typing import Any, Final

from llguidance import LLMatcher

from modules.core.files import as_pasted
from modules.core.settings import Settings
from modules.errors import InputError
from modules.filters.gbnf import gbnf_to_lark
from modules.filters.schemas import enforceable, subschemas
from modules.filters.trial import HARMLESS, require_survivable

# With free whitespace a small model can pad for ever. And `oneOf` is enforced as `anyOf`, or else it would be refused.
# Being lenient, llguidance skips what it cannot enforce, and the finished reply is checked for that.
JSON_OPTIONS: Final[Any] = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
    "lenient": True,
}
_LONGEST_MESSAGE: Final = 2000  # llguidance quotes whole lines
_PARTS_TRIED: Final = 2000


def constraint_grammars(settings: Settings, lead: str | None = None) -> list[str]:
    """Return the constraint's grammar, and that of any tool calls. `lead` is a regex for what comes before either."""
    [(name, value)] = settings.constraints.items()
    grammars = [compile_grammar(name, value)]
    if settings.tool_grammar:
        grammars.append(compile_grammar("tool_grammar", settings.tool_grammar))
    outer = {"lark_grammar": f"start: /{lead}/ @inner"}
    return [json.dumps({"grammars": [outer, _named("inner", each)]}) for each in grammars] if lead else grammars


def compile_grammar(setting: str, value: Any) -> str:
    """Raises InputError with the place of a mistake."""
    try:
        require_survivable(grammar := _translate(setting, value))
        if problem := LLMatcher.validate_grammar(grammar).strip():
            if setting == "regex":
                raise InputError(_in_brief(problem))
            raise InputError(_locate(value, problem) if setting == "json_schema" else problem)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{setting}: {str(error)[:_LONGEST_MESSAGE]}") from None
    return grammar


def is_gbnf(text: str) -> bool:
    return bool(re.search(r"(?m)^\s*[\w-]+\s*::=", text))


def _named(name: str, grammar: str) -> dict[str, Any]:
    [inner] = json.loads(grammar)["grammars"] if grammar.startswith("{") else [{"lark_grammar": grammar}]
    return {**inner, "name": name}


def _translate(setting: str, value: Any) -> str:
    if setting == "choices":
        return f"start: CHOICE\nCHOICE: {' | '.join(map(_literal, value))}"
    if setting == "regex":
        return LLMatcher.grammar_from_regex(value)
    if setting == "json_schema":
        return LLMatcher.grammar_from_json_schema(json.dumps(enforceable(value)), defaults=JSON_OPTIONS)
    text = as_pasted(value)
    return LLMatcher.grammar_from_lark(gbnf_to_lark(text) if is_gbnf(text) else text)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _in_brief(problem: str) -> str:
    """llguidance points at the mistake with carets, within a grammar that the user never wrote."""
    found = re.search(r"regex parse error:\n    (.*)\n    ( *)\^.*\nerror: (.*)", problem)
    return f"{found[3]}, at `{found[1][len(found[2]) :][:20]}`." if found else problem


def _locate(schema: dict[str, Any], problem: str) -> str:
    """llguidance names no place in a schema, so find the innermost part that has the same fault by itself."""
    cause = problem.partition("\n")[0]
    for path, part in islice(subschemas(schema), _PARTS_TRIED):
        grammar = _translate("json_schema", part if isinstance(part, dict) else {"allOf": [part]})
        if len(grammar) <= HARMLESS and LLMatcher.validate_grammar(grammar).partition("\n")[0] == cause:
            return f"{problem} (at {path})"
    return problem
