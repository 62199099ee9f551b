"""Load one extension, and call its hooks so that a failure names it."""

import importlib
import inspect
import logging
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Final

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from modules.errors import ExtensionError, InputError, describe
from modules.storage.content import Content

logger = logging.getLogger(__name__)

_KINDS: Final = {bool: "true or false", int: "a number", float: "a number", str: "text in quotes"}
_UNSUPPORTED_HOOKS: Final = (
    "custom_generate_reply",
    "custom_tokenized_length",
    "tokenizer_modifier",
)


class Extension:
    """A loaded extension. `script` is a module, or any object with hooks as its attributes."""

    def __init__(self, script: object, name: str | None = None) -> None:
        self.script = script
        self.name = name or getattr(script, "__name__", type(script).__name__)
        self.params: dict[str, Any] = getattr(script, "params", {})

    def has(self, hook: str) -> bool:
        return callable(getattr(self.script, hook, None))

    def takes_state(self, hook: str) -> bool:
        """Whether a text hook has the newer signature, `(text, state)`."""
        return len(self._parameters(hook) - {"is_chat"}) >= 2

    def call(self, hook: str, *arguments: object, returns: Any = object, **optional: object) -> Any:
        """Call a hook, with those of the optional keywords that it accepts."""
        with blame(self.name, hook):
            function = getattr(self.script, hook)
            if optional and not inspect.getfullargspec(function).varkw:
                optional = {name: value for name, value in optional.items() if name in self._parameters(hook)}
            result = function(*arguments, **optional)
            if not isinstance(result, returns):
                expected = getattr(returns, "__name__", returns)
                raise TypeError(f"it returned {type(result).__name__}, not {expected}")
            return result

    def modify(self, hook: str, text: str, state: dict[str, Any], is_chat: bool) -> str:
        arguments = (text, state) if self.takes_state(hook) else (text,)
        return str(self.call(hook, *arguments, returns=str, is_chat=is_chat))

    def _parameters(self, hook: str) -> set[str]:
        parameters = inspect.signature(getattr(self.script, hook)).parameters.values()
        return {parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD}


def load_extension(name: str, content: Content | None = None, params: Mapping[str, Any] | None = None) -> Extension:
    """Import an extension afresh, override its `params`, and run its `setup`."""
    folder = (content or Content()).find("extension", name)
    with blame(folder.name, "script.py"):
        extension = Extension(_import_script(folder), folder.name)
    spellings = {str(key).casefold(): key for key in extension.params}
    for given, value in (params or {}).items():
        if (key := spellings.get(given.casefold(), given)) not in extension.params:
            logger.warning("The extension %s has no param named %s.", extension.name, key)
        extension.params[key] = _like(extension.params.get(key), value, f"{extension.name}-{key}")
    for hook in filter(extension.has, _UNSUPPORTED_HOOKS):
        logger.warning("The extension %s has the hook %s, which Tokenloom does not call.", extension.name, hook)
    if extension.has("setup"):
        extension.call("setup")
    return extension


def _like(default: object, value: object, name: str) -> object:
    """Convert a value to the type of its default.

    In a settings file, `"5"` may stand for a number, and `"false"` for a switch.
    """
    if type(value) not in _KINDS or type(default) not in _KINDS:
        return value
    kind: Any = type(default)
    if kind is int:  # a script may write 1 for a default that can have a fraction
        kind = Annotated[int | float, Field(union_mode="left_to_right")]
    try:
        return TypeAdapter(kind, config=ConfigDict(coerce_numbers_to_str=True)).validate_python(value)
    except ValidationError:
        raise InputError(f"The setting {name} should be {_KINDS[type(default)]}, not {value!r}.") from None


def _import_script(folder: Path) -> ModuleType:
    """Import a script as `extensions.NAME.script` wherever it is, because that is how it imports its other files."""
    package = f"extensions.{folder.name}"
    for stale in [name for name in sys.modules if f"{name}.".startswith(f"{package}.")]:
        del sys.modules[stale]
    parent = sys.modules.setdefault("extensions", ModuleType("extensions"))
    parent.__dict__.setdefault("__path__", [])
    sys.modules[package] = parent.__dict__[folder.name] = ModuleType(package)
    sys.modules[package].__path__ = [str(folder)]
    importlib.invalidate_caches()
    return importlib.import_module(f"{package}.script")


@contextmanager
def blame(extension: str, hook: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.endswith("script.py")]
        place = f", line {frames[-1].lineno}" if frames else ""
        raise ExtensionError(f"The extension {extension} failed in {hook}{place}: {describe(error)}") from error
