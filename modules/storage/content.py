"""Find the characters, presets and other files that are shipped or that the user added, and save the user's."""

import os
import re
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Final

from pathvalidate import sanitize_filename
from platformdirs import user_data_path

from modules.core.paths import SHIPPED
from modules.errors import InputError

DATA_SUFFIXES: Final = (".json", ".yml", ".yaml")
# Of two files with one name, that with the later suffix counts. So a PNG beside a YAML file is only its picture.
SUFFIXES: Final = {
    "character": (".png", ".charx", *DATA_SUFFIXES),
    "lorebook": (".json",),
    "persona": DATA_SUFFIXES,
    "preset": (".txt", *DATA_SUFFIXES),
    "prompt": (".txt",),
    "template": (*DATA_SUFFIXES, ".jinja"),
}
_LONGEST_NAME: Final = 120  # bytes
_NAMED_IN_ERRORS: Final = 20


def default_data_dir() -> Path:
    return user_data_path("tokenloom", appauthor=False)


def file_name(name: str) -> str:
    """Return a file name that every system accepts, and that stays in its folder."""
    cleaned = sanitize_filename(name.encode(errors="replace").decode(), " ", max_len=_LONGEST_NAME)
    return " ".join(cleaned.split()).strip(". ") or "Unnamed"


def name_number(stem: str, name: str) -> str | None:
    """Return the ` (2)` that a file added under this name got, or an empty text. None if it has another name."""
    found = re.fullmatch(rf"{re.escape(file_name(name))}( \(\d+\)|)", stem)
    return found[1] if found else None


def shown_name(stem: str, own_name: str) -> str:
    """Return a character's or persona's name for a list, with the number that its file got if that was taken."""
    return own_name + (name_number(stem, own_name) or "")


@dataclass(frozen=True)
class Content:
    """The user's files and the shipped ones.

    A name is looked up in a listing, or cleaned before it is saved under, so none can point outside its folder.
    """

    data_dir: Path = field(default_factory=default_data_dir)
    lock: AbstractContextManager[object] = field(default_factory=threading.RLock, compare=False, repr=False)
    """Held from reading a file to saving it, so that two requests cannot undo each other."""

    def listing(self, kind: str) -> dict[str, Path]:
        """Return everything of a kind (one in SUFFIXES, or "extension") by name.

        The user's own replace shipped ones.
        """
        found = self._index(kind)
        return {name: folder / file for name, folder, file in map(found.__getitem__, sorted(found))}

    def get(self, kind: str, name: object) -> Path | None:
        found = self._index(kind).get(str(name).casefold())
        return found[1] / found[2] if found else None

    def find(self, kind: str, name: object) -> Path:
        if path := self.get(kind, name):
            return path
        names = list(self.listing(kind))
        choices = f" Choose from: {', '.join(names)}." if 0 < len(names) <= _NAMED_IN_ERRORS else ""
        raise InputError(f"There is no {kind} named {name!r}.{choices}")

    def is_own(self, kind: str, path: Path) -> bool:
        return path.parent == self.data_dir / f"{kind}s"

    def add(self, kind: str, name: str, suffix: str, data: bytes) -> Path:
        """Save under a name that is free."""
        with self.lock:
            name, taken = file_name(name), self._index(kind)
            candidates = (f"{name} ({number})" if number > 1 else name for number in count(1))
            free = next(candidate for candidate in candidates if candidate.casefold() not in taken)
            return write_atomically(self.data_dir / f"{kind}s" / f"{free}{suffix}", data)

    def replace(self, kind: str, name: str, suffix: str, data: bytes) -> Path:
        """The user's earlier files of that name go to the trash, once the new one is safely written."""
        stem = self.find(kind, name).stem
        earlier = self._own_files(kind, stem)
        self._copy_to_trash(kind, earlier)
        path = write_atomically(self.data_dir / f"{kind}s" / f"{stem}{suffix}", data)
        with _explained(path):
            for other in earlier:
                if not other.samefile(path):
                    other.unlink()
        return path

    def rename(self, kind: str, name: str, new_name: str) -> str:
        """Rename a file, and return the new name as a file can have it."""
        stem, new_name = self.find(kind, name).stem, file_name(new_name)
        if not (files := self._own_files(kind, stem)):
            raise InputError(f"{name} comes with Tokenloom, and cannot be renamed.")
        if new_name.casefold() != stem.casefold() and self.get(kind, new_name):
            raise InputError(f"There is already a {kind} named {new_name}.")
        for path in files:
            with _explained(path):
                path.rename(path.with_name(new_name + path.suffix))
        return new_name

    def remove(self, kind: str, name: str) -> str:
        """Move to the trash. Returns what `restore` takes."""
        if not (files := self._own_files(kind, self.find(kind, name).stem)):
            raise InputError(f"{name} comes with Tokenloom, and cannot be deleted.")
        trash_id = self._copy_to_trash(kind, files)
        for path in files:
            with _explained(path):
                path.unlink()
        return trash_id

    def restore(self, kind: str, trash_id: str) -> None:
        for path in (self.data_dir / "trash").glob("*/*/*"):
            if (path.parent.parent.name, path.parent.name) == (f"{kind}s", trash_id):
                if (target := self.data_dir / f"{kind}s" / path.name).exists():
                    raise InputError(f"There is a new {path.name} by now. The deleted one is in {path.parent}.")
                with _explained(target):
                    path.rename(target)

    def last_trash_id(self, kind: str, name: str) -> str | None:
        """What `restore` takes for the newest file of this name in the trash."""
        paths = (self.data_dir / "trash" / f"{kind}s").glob("*/*")
        return max((path.parent.name for path in paths if path.stem.casefold() == name.casefold()), default=None)

    def _index(self, kind: str) -> dict[str, tuple[str, Path, str]]:
        folders = SHIPPED / f"{kind}s", self.data_dir / f"{kind}s"
        return {name.casefold(): (name, folder, file) for folder in folders for name, file in _entries(folder, kind)}

    def _own_files(self, kind: str, stem: str) -> list[Path]:
        folder = self.data_dir / f"{kind}s"
        return [folder / file for name, file in _entries(folder, kind) if name.casefold() == stem.casefold()]

    def _copy_to_trash(self, kind: str, files: list[Path]) -> str:
        folder = self.data_dir / "trash" / f"{kind}s" / f"{time.strftime('%Y-%m-%d')}-{time.time_ns()}"
        with _explained(folder):
            for path in files:
                folder.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, folder)
        return folder.name


def write_atomically(path: Path, data: bytes) -> Path:
    with _explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".", dir=path.parent) as folder:
            with (draft := Path(folder) / "draft").open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            return draft.replace(path)


def _entries(folder: Path, kind: str) -> list[tuple[str, str]]:
    """List each name with its file's, in rising rank. Plain strings keep it quick for thousands of cards."""
    names = [name for name in sorted(os.listdir(folder)) if not name.startswith(".")] if folder.is_dir() else []  # noqa: PTH208
    if kind == "extension":
        return [(name, name) for name in names if (folder / name / "script.py").is_file()]
    return [
        (name[: -len(suffix)], name) for suffix in SUFFIXES[kind] for name in names if name.lower().endswith(suffix)
    ]


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
