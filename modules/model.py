"""A loaded model: its tokenizer, and the engine that runs it."""

import weakref
from collections.abc import Sequence
from typing import Any, Self

from modules.engine.engine import Engine, Load
from modules.errors import InputError
from modules.filters import Vocabulary
from modules.remote.model import RemoteModel
from modules.settings import Settings


class Model:
    """Use it in a `with` block, or call `close`, to give its memory back at once."""

    def __init__(self, name: str, load: Load, ctx_size: int | None = None) -> None:
        self.name = name
        self.engine = Engine(load)
        self.tokenizer, self.description, context_size, self.decoder_start = self.engine.facts
        self.context_size = min(filter(None, (ctx_size, context_size)), default=None)
        self.vocabulary = Vocabulary(self.tokenizer)
        self._close = weakref.finalize(self, self.engine.close)  # also at exit, when torch must not be mid-step

    def submit(self, jobs: list[Any]) -> None:
        self.engine.submit(jobs)

    def close(self) -> None:
        """Cancel the jobs that are still running, and unload."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


AnyModel = Model | RemoteModel


def local(model: AnyModel | None) -> Model:
    if not isinstance(model, Model):
        raise InputError("This needs the model's tokenizer, and a remote model's is on its own server.")
    return model


def decode(model: AnyModel, tokens: Sequence[int]) -> str:
    return b"".join(map(local(model).tokenizer.piece, tokens)).decode(errors="replace")


def hidden_tokens(model: AnyModel, settings: Settings) -> frozenset[int]:
    """Those that add nothing to a reply's text."""
    if not isinstance(model, Model):
        return frozenset()
    return model.tokenizer.ends | (model.tokenizer.specials if settings.skip_special_tokens else frozenset())
