"""The disk cache: a recurrent model's states, so that a long chat goes on at once after a restart.

A file is named by a length and a digest of the model and of that many tokens. It holds no text.
"""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Final

import numpy as np
from numpy.typing import NDArray

from modules.backends.contract import Backend
from modules.engine.sequence import Sequence
from modules.errors import describe

logger = logging.getLogger(__name__)

_MIN_TOKENS: Final = 256  # a shorter text is prefilled again quickly
_STATES_PER_TEXT: Final = 4  # those of its last two turns
_SUFFIX: Final = ".state"
_PARTIAL: Final = "partial"


class DiskCache:
    """A folder of at most `budget` bytes, which evicts the least recently used state."""

    def __init__(self, backend: Backend, folder: Path, budget: int) -> None:
        self._backend, self._folder, self._budget = backend, folder, budget
        self._expected: deque[bytes] = deque(maxlen=16)

    def expect(self, prompt: NDArray[np.int64]) -> None:
        """Mark a prompt, so that the states of its reply are saved. No others are. Thread-safe."""
        self._expected.append(prompt.tobytes())

    def lookup(self, sequence: Sequence) -> tuple[int, Path | None]:
        """Return the length and the file of the longest cache hit. Thread-safe."""
        return max(self._find(sequence.tokens[: sequence.reusable]), default=(0, None))

    def restore(self, sequence: Sequence, length: int, path: Path) -> None:
        """Open the sequence from a file, or leave it closed if the file is unusable."""
        try:
            sequence.attach(self._backend, self._backend.restore(path.read_bytes(), length), length)
            path.touch()
        except Exception as error:
            logger.warning("A chat is prefilled again, because its saved state is unusable: %s", describe(error))
            with suppress(OSError):
                path.unlink()

    def save(self, sequence: Sequence) -> None:
        """Save a state for a regenerate, and one for the next turn, which may tokenise the last token differently."""
        if sequence.tokens[: sequence.prompt_length].tobytes() not in self._expected:
            return
        partial = self._folder / _PARTIAL
        try:
            for length in {
                sequence.rewind_point(sequence.prompt_length - 1),
                sequence.rewind_point(sequence.computed - 1),
            }:
                if length >= _MIN_TOKENS:
                    self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                    partial.write_bytes(sequence.export(length))
                    digest = sha256(self._backend.identity.encode() + sequence.tokens[:length].tobytes())
                    partial.replace(self._folder / _name(length, digest.hexdigest()))
            for _, path in list(self._find(sequence.tokens))[:-_STATES_PER_TEXT]:
                path.unlink()
            self._evict()
        except OSError as error:
            logger.warning("The chat's state cannot be saved in %s: %s.", self._folder, error.strerror)
            with suppress(OSError):
                partial.unlink()

    def _find(self, tokens: NDArray[np.int64]) -> Iterator[tuple[int, Path]]:
        """Yield the saved states of these tokens' prefixes, the shortest first."""
        names = {path.name for path in self._folder.glob(f"*{_SUFFIX}")}
        lengths = {int(start) for name in names if (start := name.partition("-")[0]).isdecimal()}
        digest, done = sha256(self._backend.identity.encode()), 0
        for length in sorted(length for length in lengths if length <= len(tokens)):
            digest.update(tokens[done:length].tobytes())
            done = length
            if (name := _name(length, digest.hexdigest())) in names:
                yield length, self._folder / name

    def _evict(self) -> None:
        room = self._budget
        for path in sorted(self._folder.glob(f"*{_SUFFIX}"), key=lambda path: -path.stat().st_mtime_ns):
            if (room := room - path.stat().st_size) < 0:
                path.unlink()


def clear_states(folder: Path) -> None:
    """Delete every state. A file's name does not tell which chat it is of, and each can be computed again."""
    for path in [*folder.glob(f"*{_SUFFIX}"), folder / _PARTIAL]:
        path.unlink(missing_ok=True)


def _name(length: int, digest: str) -> str:
    return f"{length}-{digest[:32]}{_SUFFIX}"
