"""The flags of the load options, derived from their declarations."""

from argparse import ArgumentParser, ArgumentTypeError
from functools import partial
from typing import Any

from modules.core.load_option_types import Option
from modules.core.load_options import MODEL, OPTIONS, parse_value
from modules.errors import InputError


def add_load_flags(parser: ArgumentParser, default_model: str) -> None:
    """Add `--model` and a flag for each load option. One that is not given is None, so a remembered value can apply."""
    titles = dict.fromkeys([MODEL, *(option.group for option in OPTIONS.values())])
    groups = {title: parser.add_argument_group(title) for title in titles}
    names = "A Hub id, folder, .pth, .gguf, name under --model-dir or server URL."
    groups[MODEL].add_argument("--model", help=f"{names} Default: {default_model}.")
    for option in OPTIONS.values():
        add = partial(groups[option.group].add_argument, dest=option.name, default=None)
        default = f" Default: {option.default_text}." if option.default_text else ""
        add(option.flag, *option.aliases, help=(option.help + default).replace("%", "%%"), **_arity(option))
        for flag, value in option.shortcuts.items():
            add(flag, action="store_const", const=value, help=f"The same as {option.flag} {value}.")


def _arity(option: Option) -> dict[str, Any]:
    """Return the argparse keywords that say which words follow the flag."""
    if option.json_type == "boolean":
        return {"action": "store_true"}
    metavar = f"{{{','.join(option.choices)}}}" if option.choices else option.metavar
    words = {"type": partial(_parse_word, option), "metavar": metavar}
    if option.accumulates:
        return words | {"nargs": "*", "action": "extend"}
    return words | {"nargs": "+"} if option.json_type == "array" else words


def _parse_word(option: Option, word: str) -> object:
    try:
        if option.json_type == "array":
            return parse_value(option, [word], shown_as="its value")[0]
        return parse_value(option, word, shown_as="its value")
    except InputError as error:
        raise ArgumentTypeError(str(error).removeprefix("its value: ")) from None
