"""A loaded model: its tokenizer, and the engine that runs it."""

import weakref
from typing import Self

from modules.engine.engine import Engine, Load
from modules.filters import Vocabulary


class Model:
    """Use it in a `with` block, or call `close`, to give its memory back at once."""

    def __init__(self, name: str, load: Load, ctx_size: int | None = None) -> None:
        self.name = name
        self.engine = Engine(load)
        self.tokenizer, self.description, context_size, self.decoder_start = self.engine.facts
        self.context_size = min(filter(None, (ctx_size, context_size)), default=None)
        self.vocabulary = Vocabulary(self.tokenizer)
        self._close = weakref.finalize(self, self.engine.close)  # also at exit, when torch must not be mid-step

    def close(self) -> None:
        """Cancel the jobs that are still running, and unload."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
