"""The disk cache: sequences' caches, so that a long chat goes on at once after a restart or a switch of model.

A file is one part of a cache: a block of keys and values, or a recurrent state. It is named by the length at which it
ends, and a digest of the model and of that many tokens. So turns share their blocks, and no file holds text.
"""

import logging
import os
import shutil
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load, save

from modules.backends.contract import Backend, CachePart
from modules.engine.sequence import Sequence
from modules.errors import describe
from modules.kernels.checksums import verified, with_checksum
from modules.kernels.plans import HostArray

logger = logging.getLogger(__name__)

_MIN_TOKENS: Final = 256  # a shorter text is prefilled again quickly
_LENGTHS_PER_TEXT: Final = 6  # those of its last two turns
_LEFT_FREE: Final = 2e9  # bytes of the disk, which chats need more than a cache does
_FILES: Final = ("*.state", "*.kv[0-9]*", "partial")
_PARTIAL: Final = _FILES[-1]


class DiskSpace(NamedTuple):
    folder: Path
    budget: int
    """In bytes."""
    keeps_all: bool = False
    """Whether it keeps every prompt, and not only those that it was told to expect."""


class _Names:
    """The names of the files that hold parts of one sequence."""

    def __init__(self, identity: str, sequence: Sequence, ends: Iterable[int]) -> None:
        digest, done = sha256(f"{identity}{' long' if sequence.long_rope else ''}".encode()), 0
        self._stems: dict[int, str] = {}
        for end in sorted(end for end in set(ends) if end <= sequence.length):
            digest.update(sequence.tokens[done:end].tobytes())
            self._stems[end], done = f"{end}-{digest.hexdigest()[:32]}", end

    def __call__(self, part: CachePart) -> str:
        return f"{self._stems.get(part.end)}.{part.name}"


class DiskCache:
    """A folder within a budget, which evicts the least recently used files. It writes on a thread of its own."""

    def __init__(self, backend: Backend, space: DiskSpace) -> None:
        self._backend, self._space, self._folder = backend, space, space.folder
        self._expected: deque[bytes] = deque(maxlen=16)
        self._writer = ThreadPoolExecutor(1, "disk cache")
        self._writing: deque[tuple[Future[None], Sequence]] = deque()

    def expect(self, prompt: NDArray[np.int64]) -> None:
        """Mark a prompt, so that the cache of its reply is saved. Thread-safe."""
        self._expected.append(prompt.tobytes())

    def lookup(self, sequence: Sequence) -> int:
        """Return the length of the longest cache hit. Thread-safe."""
        if sequence.length <= _MIN_TOKENS:
            return 0
        return next((length for length in self._lengths(self._stored(sequence)) if length <= sequence.reusable), 0)

    def restore(self, sequence: Sequence, length: int) -> None:
        """Open the sequence from the files, or leave it closed if one is unusable."""
        name = _Names(self._backend.identity, sequence, (part.end for part in self._backend.parts(length)))
        try:
            sequence.restore(self._backend, length, lambda part: _read(self._folder / name(part)))
        except Exception as error:
            logger.warning("A chat is prefilled again, because its saved cache is unusable: %s", describe(error))
            for part in self._backend.parts(length):  # whatever damaged one may have damaged more
                with suppress(OSError):
                    (self._folder / name(part)).unlink()

    def save(self, sequence: Sequence) -> None:
        """Start to save what a regenerate needs, and the next turn, which may leave out or retokenise the reply."""
        if not self._space.keeps_all and sequence.tokens[: sequence.prompt_length].tobytes() not in self._expected:
            return
        wanted = [*sorted(sequence.snapshots)[-2:], sequence.computed - 1]
        if lengths := {length for length in map(sequence.rewind_point, wanted) if length >= _MIN_TOKENS}:
            held = sequence.fork()  # so that no block is reused before it is written
            self._writing.append((self._writer.submit(self._write, held, sorted(lengths, reverse=True)), held))

    def release(self, wait: bool = False) -> int:
        """Free the sequences that have been written, and return the bytes that the others hold."""
        while self._writing and (wait or self._writing[0][0].done()):
            written, sequence = self._writing.popleft()
            written.result()
            sequence.close()
        return sum(sequence.held_bytes for _, sequence in self._writing)

    def close(self) -> None:
        self._writer.shutdown()
        self.release()

    def _stored(self, sequence: Sequence) -> dict[CachePart, str]:
        """Return the parts of the sequence's prefixes that are on the disk, with their files' names."""
        try:
            files = {name for name in os.listdir(self._folder) if name.partition("-")[0].isdecimal()}  # noqa: PTH208
        except OSError:
            return {}
        parts = {CachePart(int(name.partition("-")[0]), name.rpartition(".")[2]) for name in files}
        name = _Names(self._backend.identity, sequence, (part.end for part in parts))
        return {part: name(part) for part in parts if name(part) in files}

    def _lengths(self, stored: dict[CachePart, str]) -> Iterator[int]:
        """Yield the lengths that these parts can restore, the longest first."""
        ends = sorted({part.end for part in stored}, reverse=True)
        return (end for end in ends if all(part in stored for part in self._backend.parts(end)))

    def _write(self, sequence: Sequence, lengths: list[int]) -> None:
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._write_parts(
                sequence, [*dict.fromkeys(part for length in lengths for part in self._backend.parts(length))]
            )
            stored = self._stored(sequence)
            latest = islice(self._lengths(stored), _LENGTHS_PER_TEXT)
            for part in stored.keys() - {part for length in latest for part in self._backend.parts(length)}:
                (self._folder / stored[part]).unlink()
            self._evict()
        except Exception as error:
            logger.warning("The chat's cache cannot be saved in %s: %s", self._folder, describe(error))
            with suppress(OSError):
                (self._folder / _PARTIAL).unlink()

    def _write_parts(self, sequence: Sequence, parts: list[CachePart]) -> None:
        """Write those that are new, as far as the budget goes. The later a part, the sooner it is evicted."""
        name = _Names(self._backend.identity, sequence, (part.end for part in parts))
        room, partial, now = self._space.budget, self._folder / _PARTIAL, time.time_ns()
        for index, part in enumerate(parts):
            path = self._folder / name(part)
            if not path.exists():
                data = with_checksum(save({str(at): array for at, array in enumerate(sequence.export(part))}))
                if len(data) > min(room, shutil.disk_usage(self._folder).free - _LEFT_FREE):
                    return
                partial.write_bytes(data)
                partial.replace(path)
            os.utime(path, ns=(now, now - 1000 * index))
            room -= path.stat().st_size

    def _evict(self) -> None:
        files = [(path.stat(), path) for path in _files(self._folder)]
        used = sum(stat.st_size for stat, _ in files)
        room = min(self._space.budget, used + shutil.disk_usage(self._folder).free - 2 * _LEFT_FREE)
        for stat, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
            if (room := room - stat.st_size) < 0:
                path.unlink()


def clear_states(folder: Path) -> None:
    """Delete every file. A name does not tell which chat it is of, and each can be computed again."""
    for path in _files(folder):
        path.unlink(missing_ok=True)


def _files(folder: Path) -> list[Path]:
    return [path for pattern in _FILES for path in folder.glob(pattern)]


def _read(path: Path) -> list[HostArray]:
    arrays = load(verified(path.read_bytes()))
    return [arrays[str(index)] for index in range(len(arrays))]
