"""JSON schemas: the part that a grammar can enforce, and a check of the finished value for the rest."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any, Final

import regex

from modules.core.files import as_mapping
from modules.core.limits import CONSTRAINT_SECONDS
from modules.errors import ModelError

_MAPS_OF_SCHEMAS: Final = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_SCHEMAS: Final = (
    *("items", "prefixItems", "additionalItems", "additionalProperties", "contains", "propertyNames"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "unevaluatedItems", "unevaluatedProperties"),
)
# llguidance skips these when it is lenient, or enforces them only in simple cases.
_UNENFORCED: Final = frozenset(
    {"contains", "propertyNames", "uniqueItems", "not", "if", "minProperties", "maxProperties"}
    | {"dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"}
)
# One part of a pattern. An assertion only rules texts out, so a pattern without it still matches all that it should.
_PART: Final = regex.compile(
    r"""(?(DEFINE)(?P<plain>\\.|\[(?:\\.|[^\]\\])*+\]|[^()])(?P<inside>(?:(?&plain)|\((?&inside)\))*+))
    (?P<assertion>\(\?<?[=!](?&inside)\)|\\[bB]) | (?P<reference>\\[1-9k]) | (?&plain)""",
    regex.VERBOSE | regex.DOTALL,
)


def subschemas(schema: Any, path: str = "#") -> Iterator[tuple[str, Any]]:
    """Yield each value that stands where a schema should, with its path, the innermost first."""
    for keyword, value in as_mapping(schema).items():
        if keyword in _MAPS_OF_SCHEMAS or (keyword in _SCHEMAS and isinstance(value, list)):
            for key, child in enumerate(value) if isinstance(value, list) else as_mapping(value).items():
                yield from subschemas(child, f"{path}/{keyword}/{key}")
        elif keyword in _SCHEMAS:
            yield from subschemas(value, f"{path}/{keyword}")
    yield path, schema


def enforceable(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Return a schema whose patterns a grammar can follow. It allows all that the given one does."""
    relaxed = deepcopy(dict(schema))
    for part in _objects(relaxed):
        if isinstance(pattern := part.get("pattern"), str):
            part["pattern"] = _without_assertions(pattern)
        if any(_without_assertions(key) != key for key in as_mapping(part.get("patternProperties"))):
            del part["patternProperties"]
            part.pop("additionalProperties", None)
    return relaxed


def needs_check(schema: Mapping[str, Any]) -> bool:
    return any(part.keys() & _UNENFORCED for part in _objects(schema)) or enforceable(schema) != schema


def nested(schemas: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Return the schemas as the `$defs` of another one, with their references following them there."""
    definitions = deepcopy(dict(schemas))
    for name, schema in definitions.items():
        for part in _objects(schema):
            if isinstance(target := part.get("$ref"), str) and target.startswith("#"):
                part["$ref"] = f"#/$defs/{name}{target[1:]}"
    return definitions


def require_fit(value: Any, schema: Mapping[str, Any], what: str) -> None:
    """Raise ModelError if a value that the model wrote breaks the schema."""
    from jsonschema import Draft202012Validator, ValidationError, exceptions, validators  # a tenth of a second
    from referencing import Registry

    def pattern(_: Any, expression: str, text: object, __: Any) -> Iterator[ValidationError]:
        with suppress(regex.error):  # another dialect's, which the grammar has enforced
            if isinstance(text, str) and not regex.search(expression, text, timeout=CONSTRAINT_SECONDS):
                yield ValidationError(f"{text!r} does not match {expression!r}")

    draft = validators.validator_for(schema, default=Draft202012Validator)
    # The grammar has enforced multiples exactly, which floats cannot, and oneOf counts as anyOf.
    keywords = {"pattern": pattern, "multipleOf": lambda *_: (), "oneOf": draft.VALIDATORS["anyOf"]}
    validator = validators.extend(draft, keywords)(schema, registry=Registry())  # an empty registry fetches no URL
    try:
        problem = exceptions.best_match(validator.iter_errors(value))
    except Exception as error:  # a malformed keyword can fail in any way
        raise ModelError(f"{what} cannot be checked against its schema: {str(error)[:200]}.") from None
    if problem:
        raise ModelError(
            f"{what} does not fit its schema at {problem.json_path}: {problem.message[:200]}. "
            f"The keyword {problem.validator} is only checked once the text is written."
        )


def _objects(schema: Any) -> list[dict[str, Any]]:
    return [part for _, part in subschemas(schema) if isinstance(part, dict)]


def _without_assertions(pattern: str) -> str:
    """A back-reference has no such stand-in, so a pattern with one gives way to the empty pattern."""
    if any(part["reference"] for part in _PART.finditer(pattern)):
        return ""
    return _PART.sub(lambda part: "" if part["assertion"] else part[0], pattern)
