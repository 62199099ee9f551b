"""A recurrent model's states on disk, so that a long chat goes on at once after a restart.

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
from modules.engine.sequence import Lane
from modules.errors import describe

logger = logging.getLogger(__name__)

WORTH_KEEPING: Final = 256  # tokens
_OF_ONE_TEXT: Final = 4  # those of its last two turns
_SUFFIX: Final = ".state"
_PARTIAL: Final = "partial"


class DiskCache:
    def __init__(self, backend: Backend, folder: Path, budget: int) -> None:
        self._backend, self._folder, self._budget = backend, folder, budget
        self._expected: deque[bytes] = deque(maxlen=16)

    def expect(self, prompt: NDArray[np.int64]) -> None:
        """From any thread. Only replies to such prompts are kept."""
        self._expected.append(prompt.tobytes())

    def offer(self, lane: Lane) -> tuple[int, Path | None]:
        """From any thread."""
        return max(self._find(lane.tokens[: lane.reusable]), default=(0, None))

    def lend(self, lane: Lane, length: int, path: Path) -> None:
        """Leaves the lane closed if the file is unusable."""
        try:
            lane.resume(self._backend, self._backend.restore(path.read_bytes(), length), length)
            path.touch()
        except Exception as error:
            logger.warning("A chat is read again, because its saved state is unusable: %s", describe(error))
            with suppress(OSError):
                path.unlink()

    def keep(self, lane: Lane) -> None:
        """The state for a regenerate, and that for the next turn, whose text may split the last token differently."""
        if lane.tokens[: lane.prompt_length].tobytes() not in self._expected:
            return
        partial = self._folder / _PARTIAL
        try:
            for length in {lane.reach(lane.prompt_length - 1), lane.reach(lane.read - 1)}:
                if length >= WORTH_KEEPING:
                    self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                    partial.write_bytes(lane.export(length))
                    digest = sha256(self._backend.identity.encode() + lane.tokens[:length].tobytes())
                    partial.replace(self._folder / _name(length, digest.hexdigest()))
            for _, path in list(self._find(lane.tokens))[:-_OF_ONE_TEXT]:
                path.unlink()
            self._shrink()
        except OSError as error:
            logger.warning("The chat's state cannot be saved in %s: %s.", self._folder, error.strerror)
            with suppress(OSError):
                partial.unlink()

    def _find(self, tokens: NDArray[np.int64]) -> Iterator[tuple[int, Path]]:
        """The states after beginnings of these tokens, the shortest first."""
        names = {path.name for path in self._folder.glob(f"*{_SUFFIX}")}
        lengths = {int(start) for name in names if (start := name.partition("-")[0]).isdecimal()}
        digest, done = sha256(self._backend.identity.encode()), 0
        for length in sorted(length for length in lengths if length <= len(tokens)):
            digest.update(tokens[done:length].tobytes())
            done = length
            if (name := _name(length, digest.hexdigest())) in names:
                yield length, self._folder / name

    def _shrink(self) -> None:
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
