"""A loaded model: its tokenizer, and the engine that runs it."""

import weakref
from collections.abc import Callable
from typing import Self

from modules.backends.contract import Backend, Tokenizer
from modules.engine.engine import Engine


class Model:
    """Use it in a `with` block, or call `close`, to give its memory back at once."""

    def __init__(self, name: str, load: Callable[[], tuple[Backend, Tokenizer]], ctx_size: int | None = None) -> None:
        self.name = name
        self.engine = Engine(load)
        self.tokenizer = self.engine.tokenizer
        self.description = self.engine.description
        self.context_size = min(filter(None, (ctx_size, self.engine.context_size)), default=None)
        self._close = weakref.finalize(self, self.engine.close)  # also at exit, when torch must not be mid-step

    def close(self) -> None:
        """Cancel the jobs that are still running, and unload."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
