"""Find the characters, presets and extensions that are shipped or that the user added."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final

import yaml
from platformdirs import user_data_path

from modules.errors import InputError

SHIPPED: Final = Path(__file__).parent.parent
DATA_SUFFIXES: Final = (".yaml", ".yml", ".json")
_QUOTE_ADVICE: Final = "If that value is text, put it all in single quotes."


def default_data_dir() -> Path:
    return user_data_path("tokenloom", appauthor=False)


@dataclass(frozen=True)
class Content:
    """Names are looked up in a listing and never joined to a path, so none can point outside its folder."""

    data_dir: Path = field(default_factory=default_data_dir)

    def listing(self, kind: str) -> dict[str, Path]:
        """Everything of a kind ("character", "preset" or "extension") by name. The user's own replace shipped ones."""
        found = {name.casefold(): (name, path) for name, path in self._entries(kind) if not name.startswith(".")}
        return dict(found[key] for key in sorted(found))

    def find(self, kind: str, name: object) -> Path:
        listing = self.listing(kind)
        for candidate, path in listing.items():
            if candidate.casefold() == str(name).casefold():
                return path
        raise InputError(f"There is no {kind} named {name!r}. Choose from: {', '.join(listing)}.")

    def _entries(self, kind: str) -> Iterator[tuple[str, Path]]:
        for root in (SHIPPED, self.data_dir):
            for path in sorted((root / f"{kind}s").glob("*")):
                if kind == "extension":
                    if (path / "script.py").is_file():
                        yield path.name, path
                elif path.suffix.lower() in DATA_SUFFIXES:
                    yield path.stem, path


def read_mapping(path: Path, loader: type[yaml.SafeLoader] = yaml.SafeLoader) -> dict[str, Any]:
    """The `key: value` pairs of a YAML or JSON file."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        data = json.loads(text) if path.suffix.lower() == ".json" else yaml.load(text, loader)
    except UnicodeError:
        raise InputError(f"{path.name} is not UTF-8 text. Save it again as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        place = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path.name} has a mistake{place}: {error.problem}. {_QUOTE_ADVICE}") from None
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"{path.name} cannot be read: {error}") from None
    if not isinstance(data, dict | None):
        raise InputError(f"{path.name} should hold `key: value` pairs.")
    return {str(key).strip(): value for key, value in (data or {}).items()}


def lower_keys(values: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in values.items()}
