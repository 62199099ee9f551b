"""The load options that are kept for each model. Those that run code or commands are flags only."""

from collections.abc import Mapping
from typing import Annotated, Any, Final

from pydantic import AfterValidator

from modules.core.load_option_types import ModelKind, Option
from modules.core.load_options import OPTIONS, find_option, parse_value
from modules.errors import InputError

OptionValues = dict[str, Any]
"""Parsed values by option name, for only those options that were given."""

MODEL_OPTIONS: Final[Mapping[str, Option]] = {name: option for name, option in OPTIONS.items() if option.label}
"""The options that the page and the API may set."""


def options_for(kind: ModelKind) -> list[Option]:
    """Return the options that the page offers for a kind of model."""
    return [option for option in MODEL_OPTIONS.values() if kind in option.kinds]


def parse_model_options(values: object, with_labels: bool = False) -> OptionValues:
    """Validate options from the page, the API or the database. With `with_labels`, errors name the page's field."""
    if not isinstance(values, Mapping):
        raise InputError("Load options must be an object of names and values.")
    parsed = {}
    for name, value in values.items():
        option = find_option(name)
        if name not in MODEL_OPTIONS:
            raise InputError(f"{name} can be set only on the command line, with {option.flag}.")
        shown_as = f"“{option.label}”" if with_labels else name
        parsed[name] = parse_value(option, value.strip() if isinstance(value, str) else value, shown_as)
    return parsed


ModelOptions = Annotated[OptionValues, AfterValidator(lambda values: parse_model_options(values))]
"""One model's stored options, as a type that pydantic validates."""
