"""What a load option's declaration holds, and the forms in which people write its value."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Final, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from modules.core.memory import parse_amount
from modules.errors import InputError

ModelKind = Literal["transformers", "rwkv", "gguf", "remote"]
KIND_NAMES: Final[Mapping[ModelKind, str]] = {
    "transformers": "a transformers model",
    "rwkv": "an RWKV .pth model",
    "gguf": "a GGUF file",
    "remote": "a remote server",
}

Scope = Literal["server", "inherited", "first"]
"""Which models a flag is for: all that the server loads; the first, and later ones by default; or only the first."""

_TYPE_NAMES: Final = {
    "boolean": "true or false",
    "integer": "a whole number",
    "number": "a number",
    "string": "text",
    "array": "a list",
}


@dataclass(frozen=True, kw_only=True, eq=False)
class Option:
    """Where a load option applies, and how it appears on the command line and the page."""

    group: str
    """Its heading in `--help` and in the reference."""
    kinds: tuple[ModelKind, ...]
    """The kinds of model that honour it."""
    refused_for: tuple[ModelKind, ...] = ()
    """The kinds that fail to load if it is set. The rest ignore it."""
    scope: Scope = "server"
    unset: str = ""
    """What happens without it, if the default value does not say."""

    metavar: str | None = None
    aliases: tuple[str, ...] = ()
    shortcuts: Mapping[str, str] = field(default_factory=dict)
    """Flags that each stand for one value."""
    accumulates: bool = False
    """Whether a repeated flag adds to the list."""

    label: str = ""
    """Its field on the Model tab. With one, it is also remembered for each model, so it must not run code."""
    is_secret: bool = False
    """Whether it is never stored or shown."""

    # The rest is filled in from the field that it annotates.
    name: str = ""
    help: str = ""
    default: object = None
    json_type: str = ""
    choices: tuple[str, ...] = ()
    minimum: float | None = None
    maximum: float | None = None

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    @property
    def expected(self) -> str:
        """Its type and range, in words that can follow "must be"."""
        if self.choices:
            return f"one of: {', '.join(self.choices)}"
        limits = [(self.minimum, "at least"), (self.maximum, "at most")]
        span = " and ".join(f"{words} {limit:g}" for limit, words in limits if limit is not None)
        return f"{_TYPE_NAMES[self.json_type]} of {span}" if span else _TYPE_NAMES[self.json_type]

    @property
    def default_text(self) -> str:
        """What happens without it. Empty if the answer is nothing."""
        return self.unset or str(self.default or "")


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):  # pydantic would take it for 0 or 1
        raise ValueError
    return value


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str | os.PathLike | int | float) else value


def _checked_amount(value: str | float) -> str | float:
    parse_amount(value)
    return value


def absolute_path(path: str | Path) -> Path:
    try:
        return Path(path).expanduser().absolute()
    except RuntimeError:
        raise InputError(f"the home folder in {path} cannot be found.") from None


Integer = Annotated[int, BeforeValidator(_not_boolean)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_not_boolean)]
Gigabytes = Annotated[float, Field(ge=0), BeforeValidator(_not_boolean)]
Amount = Annotated[str | int | float, BeforeValidator(_checked_amount)]
Amounts = Annotated[tuple[Amount, ...], BeforeValidator(_as_list)]
AbsolutePath = Annotated[Path, AfterValidator(absolute_path)]
ModelName = Annotated[str, BeforeValidator(_path_as_text)]
ModelNames = Annotated[
    tuple[ModelName, ...], BeforeValidator(_as_list), AfterValidator(lambda names: tuple(dict.fromkeys(names)))
]
