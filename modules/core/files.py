"""Read the files that users bring. Every failure is an InputError that names the file and the cause."""

import json
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import partial
from io import BytesIO, StringIO
from pathlib import Path, PurePath
from typing import Any, Final, Self

import webencodings
import yaml

from modules.core.limits import (
    DEEPEST_NESTING,
    LARGEST_YAML,
    MB,
    MOST_ARCHIVE_MEMBERS,
    MOST_FILE_VALUES,
    MOST_YAML_ALIASES,
    json_values,
    require_at_most,
    require_shallow,
    require_size,
)
from modules.errors import InputError

_QUOTE_ADVICE: Final = "If that value is text, put it all in single quotes."


class TextLoader(yaml.SafeLoader):
    """A YAML loader for which every value is text, also a name such as `No` or `007`."""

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
        """Return its text, from UTF-8 or the encoding that a BOM names, with every line break as `\\n`."""
        try:
            text, _ = webencodings.decode(self.data, "utf-8", errors="strict")
        except UnicodeError:
            raise InputError(f"{self.name} is not UTF-8 text. Save it again as UTF-8.") from None
        return StringIO(text, newline=None).read()

    def plain_text(self) -> str:
        """Return its text, for use as it is. A NUL shows that it is binary, or UTF-16 without a BOM."""
        if "\0" in (text := self.text()):
            raise InputError(f"{self.name} is not UTF-8 text: it has NUL characters. Save it again as UTF-8.")
        return text

    def mapping(self, loader: type[yaml.SafeLoader] = yaml.SafeLoader) -> dict[str, Any]:
        """Return the `key: value` pairs of a JSON or YAML file."""
        require_at_most(self.name, json_values(self.data), MOST_FILE_VALUES, "values")
        text = self.text()
        try:
            data = json.loads(text) if self.suffix == ".json" else _load_yaml(self.name, text, loader)
        except InputError:
            raise
        except yaml.MarkedYAMLError as error:
            place = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
            raise InputError(f"{self.name} has a mistake{place}: {error.problem}. {_QUOTE_ADVICE}") from None
        except json.JSONDecodeError as error:
            cause = f"is not valid JSON on line {error.lineno}: {error.msg}" if text.strip() else "is empty"
            raise InputError(f"{self.name} {cause}.") from None
        except (ValueError, RecursionError, yaml.YAMLError) as error:
            raise InputError(f"{self.name} cannot be read: {error}") from None
        require_shallow(self.name, data)
        if not isinstance(data, dict | None):
            raise InputError(f"{self.name} should hold `key: value` pairs.")
        return {str(key).strip(): value for key, value in (data or {}).items()}

    @contextmanager
    def archive(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(BytesIO(self.data)) as archive:
                require_at_most(self.name, len(members := archive.infolist()), MOST_ARCHIVE_MEMBERS, "files")
                require_size(f"{self.name}, unpacked,", sum(member.file_size for member in members))
                for member in members:
                    _verify(archive, member)
                yield archive
        except InputError:
            raise
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError, ValueError, OverflowError) as error:
            raise InputError(f"{self.name} is a damaged archive: {error}.") from None


def read_mapping(path: Path) -> dict[str, Any]:
    return File.read(path).mapping()


def lower_keys(values: dict[str, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in values.items()}


def as_text(value: object) -> str:
    """Read A field that should be text. JavaScript tools leave half of an emoji where they cut one."""
    text = str(value) if isinstance(value, str | int | float) else ""
    return text.encode(errors="replace").decode().replace("\r\n", "\n")


def as_whole(value: object) -> int | None:
    """Read A field that should be a whole number, also as `2.0` or `"2"`."""
    found = re.fullmatch(r"(-?[0-9]{1,18})(\.0*)?", as_text(value).strip())
    return int(found[1]) if found else None


def as_flag(value: object) -> bool:
    return as_text(value).strip().lower() in ("true", "yes", "1", "1.0")


def as_mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def json_bytes(value: object, indent: int | None = 2) -> bytes:
    return json.dumps(value, ensure_ascii=False, indent=indent, default=str).encode(errors="backslashreplace")


def yaml_bytes(value: object) -> bytes:
    return yaml.safe_dump(value, allow_unicode=True, sort_keys=False, encoding="utf-8")


def _verify(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
    """Check a member's real size, because zipfile unpacks it whole before it cuts it to the size that it claims."""
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise zipfile.BadZipFile(f"{member.filename} is not packed with Deflate")
    longer = copy(member)
    longer.file_size += 1
    with archive.open(longer) as stream:
        if sum(map(len, iter(partial(stream.read, MB), b""))) > member.file_size:
            raise zipfile.BadZipFile(f"{member.filename} is larger than it claims")


def _load_yaml(name: str, text: str, loader: type[yaml.SafeLoader]) -> Any:
    require_size(name, len(text), LARGEST_YAML)
    aliases = depth = 0
    for event in yaml.parse(text, loader):
        aliases += isinstance(event, yaml.AliasEvent)
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        require_at_most(name, aliases, MOST_YAML_ALIASES, "aliases")
        require_at_most(name, depth, DEEPEST_NESTING, "levels")
    return yaml.load(text, loader)


def as_pasted(text: str) -> str:
    """Return A field's text without the BOM and CRLF of the file that it came from."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n")
