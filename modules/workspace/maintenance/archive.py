"""A data folder, less its models and caches, as one ZIP file."""

import os
import sqlite3
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import Final

from modules.core.limits import DEEPEST_NESTING, require_at_most
from modules.errors import InputError
from modules.storage.database import StorageError
from modules.storage.database.backups import damage_report, flush, require_space, snapshot
from modules.storage.database.errors import is_damage
from modules.storage.database.layout import BACKUPS, DATABASE, REPLACED, SERVER_LOCK, STATES
from modules.storage.database.soundness import file_size

SCRATCH_PREFIX: Final = ".tokenloom-"

_LEFT_OUT: Final = ("models", "loras", STATES, BACKUPS, REPLACED, SERVER_LOCK)
_BLOCK_BYTES: Final = 4096  # what even an empty file costs


def write_archive(data_dir: Path, target: Path) -> int:
    """Write a backup, and return how many files it has. The target appears only once it is whole."""
    database = data_dir / DATABASE
    try:
        if not file_size(database):
            raise InputError(f"There is no {DATABASE} in {data_dir}. Name the data folder with --user-data-dir.")
        if target.exists():
            raise InputError(f"{target} is there already. Choose another name.")
        own = [path for path in sorted(data_dir.iterdir()) if not is_left_out(path.name) and path != database]
        files = [file for path in own for file in _files_under(path, {data_dir.resolve()})]
        require_space(target.parent, 2 * file_size(database) + sum(map(file_size, files)))
        with TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=target.parent) as scratch:
            snapshot(database, copy := Path(scratch, DATABASE))
            (partial := Path(scratch, "partial")).touch(0o600)  # it holds chats, and maybe keys
            with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
                archive.write(copy, DATABASE)
                for file in files:
                    archive.write(file, file.relative_to(data_dir))
                archive.comment = _comment(len(files) + 1)
            flush(partial)
            partial.replace(target)
    except (sqlite3.Error, OSError, UnicodeError) as error:
        problem = damage_report(database, error) if is_damage(error) else f"Cannot back up to {target}: {error}."
        raise StorageError(problem) from error
    return len(files) + 1


def unpack_archive(file: Path, folder: Path) -> None:
    """Unpack into an empty folder. Links and modes are not restored, so that nothing can lead out of it."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            for member in members:
                _check_member(file, member)
            if archive.comment.startswith(b"Tokenloom") and archive.comment != _comment(len(members)):
                raise zipfile.BadZipFile("it has other files than it was made with")
            require_space(folder, sum(member.file_size + _BLOCK_BYTES for member in members))
            archive.extractall(folder)
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError) as error:
        raise InputError(f"{file} is damaged, cut short or not a backup ({error}).") from None
    if strangers := [path.name for path in folder.iterdir() if is_left_out(path.name)]:
        raise InputError(f"{file} is not a backup: it holds {strangers[0]!r}.")
    if not (folder / DATABASE).is_file():
        raise InputError(f"{file} is not a backup: it has no {DATABASE}.")


def is_left_out(name: str) -> bool:
    """Whether an entry of the data folder belongs in no backup. Many file systems ignore case."""
    return name.casefold() in _LEFT_OUT or name.casefold().startswith((f"{DATABASE}-", SCRATCH_PREFIX))


def _files_under(path: Path, ancestors: set[Path]) -> Iterator[Path]:
    """List a folder's files.

    Links are followed, since a linked folder of cards is the user's data too. A loop of them is not.
    """
    if path.is_file():
        yield path
    elif path.is_dir() and path.name != "__pycache__" and (real := path.resolve()) not in ancestors:
        for child in sorted(path.iterdir()):
            yield from _files_under(child, ancestors | {real})


def _check_member(file: Path, member: zipfile.ZipInfo) -> None:
    name = PurePath(member.filename)
    if name.anchor or not name.parts or os.pardir in name.parts:
        raise InputError(f"{file} is not a backup: {member.filename!r} leads out of the data folder.")
    require_at_most(f"A path in {file}", len(name.parts), DEEPEST_NESTING, "levels")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # zipfile unpacks others unbounded
        raise zipfile.BadZipFile(f"{member.filename!r} is not packed with Deflate")


def _comment(count: int) -> bytes:
    """Return a comment that counts the files. No checksum covers a ZIP's directory, where damage can hide some."""
    return f"Tokenloom backup of {count} files".encode()
