"""The folder that holds all of a download until it is whole. Discarding the download is deleting that folder."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Self

from modules.core.memory import amount
from modules.errors import ModelError
from modules.weights.download.progress import ProgressTracker


@dataclass(frozen=True)
class Staging:
    """One download's folder, and the lock that guards it."""

    folder: Path
    lock: Path

    @classmethod
    def of(cls, name: str, parent: Path, locks: Path) -> Self:
        """Return a download's staging. `parent` must be on the file system that the files will be moved to."""
        digest = sha256(name.encode(errors="replace")).hexdigest()[:16]
        return cls(parent / digest, locks / f"{digest}.lock")

    @property
    def size(self) -> int:
        with suppress(FileNotFoundError):  # discarded meanwhile
            return sum(path.stat().st_size for path in self.folder.glob("*"))
        return 0

    @contextmanager
    def held(self, tracker: ProgressTracker) -> Iterator[None]:
        """Keep other threads and processes out. Afterwards the folder is gone, unless there are bytes to resume."""
        from filelock import FileLock, Timeout

        lock, is_done = FileLock(self.lock), False
        try:
            self.lock.parent.mkdir(parents=True, exist_ok=True)
            while not lock.is_locked:
                try:
                    lock.acquire(blocking=False)
                except Timeout:
                    tracker.tick()
            self.folder.mkdir(parents=True, exist_ok=True)
            yield
            is_done = True
        except OSError as error:
            if not error.errno:  # the Hub's client derives its HTTP errors from OSError
                raise
            raise ModelError(f"{error.filename or self.folder} cannot be written: {error.strerror}.") from error
        finally:
            if lock.is_locked and (is_done or not self.size):
                self.discard()
            lock.release()

    def require_disk(self, size: int) -> None:
        if size > (free := shutil.disk_usage(self.folder).free):
            place = self.folder.parent.parent
            raise ModelError(
                f"it is too large: it needs {amount(size)} more in {place}, which has {amount(free)} free."
            )

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        with suppress(OSError):  # it holds other downloads
            self.folder.parent.rmdir()
