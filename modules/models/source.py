"""What a model's name means. This is the one place that tells the kinds of model apart, and it makes no request."""

from collections.abc import Mapping
from pathlib import Path
from typing import Final, NamedTuple, Self

from modules.core.load_option_types import ModelKind
from modules.models.remote.address import is_url, public_name
from modules.weights.checkpoints.local import find_local, is_gguf

_KINDS_BY_SUFFIX: Final[Mapping[str, ModelKind]] = {".gguf": "gguf", ".pth": "rwkv"}


class ModelSource(NamedTuple):
    name: str
    kind: ModelKind
    path: Path | None
    """None for a remote server, and for a name that is left to the Hub."""

    @classmethod
    def find(cls, name: str, model_dir: Path | None) -> Self:
        if is_url(name):
            return cls(name=name, kind="remote", path=None)
        path = find_local(name, model_dir)
        if path and is_gguf(path):
            return cls(name=name, kind="gguf", path=path)
        suffix = "" if path and path.is_dir() else (path or Path(name)).suffix
        return cls(name=name, kind=_KINDS_BY_SUFFIX.get(suffix, "transformers"), path=path)

    @property
    def identity(self) -> str:
        """A name that is the same for every way of naming the model, and has no secrets in it."""
        return str(self.path or public_name(self.name))
