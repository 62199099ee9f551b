"""What every model has, whether it runs here or on another server."""

import weakref
from collections.abc import Callable
from typing import Self


class Loaded:
    """Use it in a `with` block, or call `close`, to give back what it holds at once."""

    description: str
    context_size: int | None
    revision: str = ""
    """The Hub's commit, or when the files last changed. A remote server does not tell."""
    lora: tuple[str, ...] = ()
    """The names of the adapters that were added to its weights."""

    def __init__(self, name: str, release: Callable[[], None]) -> None:
        self.name = name
        self._release = weakref.finalize(self, release)  # also at exit, when no thread may be in the middle of a step

    @property
    def path(self) -> str:
        """How it runs: "tuned", "general" or "remote"."""
        return self.description.partition(" ")[0]

    def close(self) -> None:
        """Cancel the jobs that are still running, and unload."""
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
