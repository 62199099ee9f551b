"""What a model's name means. This is the one place that tells the kinds of model apart, and it makes no request."""

from collections.abc import Mapping
from pathlib import Path
from typing import Final, NamedTuple, Self

from modules.core.load_option_types import ModelKind
from modules.models.remote.address import is_url, public_name
from modules.models.stores.entry import Entry
from modules.models.stores.registry import find_by_file_name, find_stored
from modules.weights.checkpoints.local import find_local, is_gguf, model_folder, suffix_of

_KINDS_BY_SUFFIX: Final[Mapping[str, ModelKind]] = {".gguf": "gguf", ".pth": "rwkv"}


class ModelSource(NamedTuple):
    name: str
    kind: ModelKind
    path: Path | None
    """None for a remote server, and for a name that is left to the Hub."""
    entry: Entry | None = None
    """Its entry in another program's store."""

    @classmethod
    def find(cls, name: str, model_dir: Path | None) -> Self:
        """Look for a path, then in the model folder, and then in the stores."""
        if is_url(name):
            return cls(name=name, kind="remote", path=None)
        if path := find_local(name, model_dir):
            return cls(name=name, kind=kind_of(path), path=path)
        if same := find_by_file_name(name, model_folder(model_dir)):
            return cls.find(same.name, model_dir)
        on_hub = name.removeprefix("hf.co/")
        if not (entry := find_stored(name) or (on_hub != name and find_stored(on_hub))):
            kind = "gguf" if ":" in name else _KINDS_BY_SUFFIX.get(suffix_of(name), "transformers")
            return cls(name=on_hub, kind=kind, path=None)
        if not entry.program:
            return cls(name=entry.name, kind=kind_of(entry.path), path=None)
        return cls(name=entry.name, kind="gguf" if entry.problem else kind_of(entry.path), path=entry.path, entry=entry)

    @property
    def identity(self) -> str:
        """A name that is the same for every way of naming the model, and has no secrets in it."""
        if self.entry and self.entry.origin == "Ollama":  # a pull changes its blob, which other tags may share
            return self.name
        return str(self.path or public_name(self.name))


def kind_of(path: Path) -> ModelKind:
    if is_gguf(path):
        return "gguf"
    return "transformers" if path.is_dir() else _KINDS_BY_SUFFIX.get(suffix_of(path), "transformers")
