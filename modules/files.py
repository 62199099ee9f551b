"""Read the files that users bring. Every failure is an InputError that names the file and the cause."""

import json
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path, PurePath
from typing import Any, Final, Self

import yaml

from modules.errors import InputError

LARGEST_FILE: Final = 256 * 2**20  # also of an archive, once it is unpacked
_MOST_MEMBERS: Final = 10_000
_MOST_ALIASES: Final = 8  # each can double what a YAML file stands for
_QUOTE_ADVICE: Final = "If that value is text, put it all in single quotes."


class TextLoader(yaml.SafeLoader):
    """Every value is text, also a name such as `No` or `007`."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        start: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(":null")]
        for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


@dataclass(frozen=True)
class File:
    name: str
    data: bytes

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            require_size(path.name, path.stat().st_size)
            return cls(path.name, path.read_bytes())
        except OSError as error:
            raise InputError(f"{path.name} cannot be read: {error.strerror}.") from None

    @property
    def stem(self) -> str:
        return PurePath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePath(self.name).suffix.lower()

    def text(self) -> str:
        try:
            return self.data.decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeError:
            raise InputError(f"{self.name} is not UTF-8 text. Save it again as UTF-8.") from None

    def mapping(self, loader: type[yaml.SafeLoader] = yaml.SafeLoader) -> dict[str, Any]:
        """The `key: value` pairs of a JSON or YAML file."""
        text = self.text()
        try:
            data = json.loads(text) if self.suffix == ".json" else _load_yaml(text, loader)
        except yaml.MarkedYAMLError as error:
            place = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
            raise InputError(f"{self.name} has a mistake{place}: {error.problem}. {_QUOTE_ADVICE}") from None
        except json.JSONDecodeError as error:
            cause = f"is not valid JSON on line {error.lineno}: {error.msg}" if text.strip() else "is empty"
            raise InputError(f"{self.name} {cause}.") from None
        except (ValueError, RecursionError, yaml.YAMLError) as error:
            raise InputError(f"{self.name} cannot be read: {error}") from None
        if not isinstance(data, dict | None):
            raise InputError(f"{self.name} should hold `key: value` pairs.")
        return {str(key).strip(): value for key, value in (data or {}).items()}

    @contextmanager
    def archive(self) -> Iterator[zipfile.ZipFile]:
        """zipfile gives no more of a member than the size that is checked here."""
        try:
            with zipfile.ZipFile(BytesIO(self.data)) as archive:
                if len(members := archive.infolist()) > _MOST_MEMBERS:
                    raise InputError(f"{self.name} holds more than {_MOST_MEMBERS:,} files.")
                require_size(f"{self.name}, unpacked,", sum(member.file_size for member in members))
                yield archive
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as error:
            raise InputError(f"{self.name} is a damaged archive: {error}.") from None


def require_size(name: str, size: int, limit: int = LARGEST_FILE) -> None:
    if size > limit:
        raise InputError(f"{name} is larger than the limit of {limit // 2**20} MB.")


def read_mapping(path: Path) -> dict[str, Any]:
    return File.read(path).mapping()


def lower_keys(values: dict[str, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in values.items()}


def as_text(value: object) -> str:
    """A field that should be text. JavaScript tools leave half of an emoji where they cut one."""
    text = str(value) if isinstance(value, str | int | float) else ""
    return text.encode(errors="replace").decode().replace("\r\n", "\n")


def as_mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def json_bytes(value: object, indent: int | None = 2) -> bytes:
    return json.dumps(value, ensure_ascii=False, indent=indent, default=str).encode(errors="backslashreplace")


def yaml_bytes(value: object) -> bytes:
    return yaml.safe_dump(value, allow_unicode=True, sort_keys=False, encoding="utf-8")


def _load_yaml(text: str, loader: type[yaml.SafeLoader]) -> Any:
    if sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(text, loader)) > _MOST_ALIASES:
        raise ValueError(f"it has more than {_MOST_ALIASES} aliases.")
    return yaml.load(text, loader)
