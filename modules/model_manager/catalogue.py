"""The models and adapters on this machine: in the user's folders, and in the Hub's cache. It makes no request."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from modules.core.load_option_types import ModelKind
from modules.errors import InputError, TokenloomError
from modules.models.source import ModelSource
from modules.weights.checkpoints.adapters import Adapter, adapter_weights
from modules.weights.checkpoints.local import CHECKPOINTS, WRITERS, files_of, is_complete, parts_of
from modules.weights.download.hub import cache_folder
from modules.weights.download.links import delete_from_link, is_from_link

if TYPE_CHECKING:
    from huggingface_hub import CachedRevisionInfo, HFCacheInfo


class Entry(NamedTuple):
    """A model or an adapter on this machine."""

    name: str
    """The name to load it by."""
    path: Path
    from_hub: bool

    @property
    def is_downloaded(self) -> bool:
        return self.from_hub or is_from_link(self.path)


@dataclass(frozen=True)
class Catalogue:
    """Lists and deletes the models and adapters in the user's folders and in the Hub's cache."""

    model_dir: Path
    lora_dir: Path

    @classmethod
    def under(cls, data_dir: Path, model_dir: Path | None = None, lora_dir: Path | None = None) -> Self:
        return cls(model_dir or data_dir / "models", lora_dir or data_dir / "loras")

    def models(self) -> list[Entry]:
        found = list(self._own_models())
        for repository, main in _cached():
            if _is_language_model(main.snapshot_path):
                found.append(Entry(repository, main.snapshot_path, from_hub=True))
            for path in (file.file_path for file in main.files if parts_of(file.file_name)):
                name = f"{repository}/{path.relative_to(main.snapshot_path).as_posix()}"
                found.append(Entry(name, path, from_hub=True))
        return sorted(found, key=lambda entry: entry.name.casefold())

    def adapters(self) -> list[Entry]:
        own = (Entry(path.name, path, from_hub=False) for path in self.lora_dir.glob("*"))
        cached = (Entry(repository, main.snapshot_path, from_hub=True) for repository, main in _cached())
        return sorted(entry for entry in (*own, *cached) if adapter_weights(entry.path))

    def identity(self, name: str) -> str:
        return ModelSource.find(name, self.model_dir).identity

    def kind(self, name: str) -> ModelKind:
        return ModelSource.find(name, self.model_dir).kind

    def delete(self, name: str) -> None:
        """Delete a downloaded model or adapter, if it exists. The user's own files are refused."""
        entries = [entry for entry in (*self.models(), *self.adapters()) if entry.name == name]
        if not entries:
            return
        if not (entry := next((each for each in entries if each.is_downloaded), None)):
            raise InputError(f"{name} was not downloaded here. Delete it from its folder yourself.")
        try:
            if entry.from_hub:
                _delete_from_cache(entry)
            else:
                for part in files_of(entry.path):
                    delete_from_link(part)
        except OSError as error:
            raise InputError(f"{name} cannot be deleted: {error.strerror}.") from error

    def _own_models(self) -> Iterator[Entry]:
        for path in self.model_dir.glob("[!.]*"):
            inside = [] if (path / "config.json").is_file() else [path, *path.glob("*")]
            checkpoints = [each for each in inside if parts_of(each.name) and each.is_file()]
            if sum(len(parts_of(each.name)) for each in checkpoints) > 1 and path.is_dir():
                yield from (Entry(f"{path.name}/{each.name}", each, from_hub=False) for each in checkpoints)
            elif checkpoints or not inside:
                yield Entry(path.name, next(iter(checkpoints), path), from_hub=False)


def base_of(adapter: Entry) -> str:
    """Return the name of an adapter's base model, or "" if its config cannot be read."""
    with suppress(TokenloomError):
        return Adapter.read(adapter.name, adapter.path).config.base_model_name_or_path
    return ""


def _delete_from_cache(entry: Entry) -> None:
    """Delete a model's files from the Hub's cache. Other checkpoints in the same repository stay."""
    cache, repository = _scan(), "/".join(entry.name.split("/")[:2])
    [own] = (each for each in cache.repos if (each.repo_type, each.repo_id) == ("model", repository))
    main = own.refs["main"]
    if entry.path.is_file():
        files = [file for file in main.files if file.file_path in files_of(entry.path)]
    else:
        files = [file for file in main.files if not file.file_name.endswith(CHECKPOINTS)]
    cache = replace(cache, repos=frozenset([own]))  # a copy of a repository has the same commits
    plan = cache.delete_revisions(main.commit_hash) if len(files) == len(main.files) else cache.delete_files(*files)
    plan.execute()


def _scan() -> "HFCacheInfo":
    folder = cache_folder()
    from huggingface_hub import scan_cache_dir

    return scan_cache_dir(folder)


def _cached() -> list[tuple[str, "CachedRevisionInfo"]]:
    """Return each cached model repository's id, with its main revision."""
    repositories = _scan().repos if cache_folder().is_dir() else ()
    return [
        (each.repo_id, each.refs["main"]) for each in repositories if each.repo_type == "model" and "main" in each.refs
    ]


def _is_language_model(folder: Path) -> bool:
    """Whether a folder holds a whole language model. The Hub's cache has other tools' models too."""
    with suppress(OSError, ValueError, KeyError, AttributeError):
        classes = json.loads((folder / "config.json").read_bytes()).get("architectures") or WRITERS
        return is_complete(folder) and any(name.endswith(WRITERS) for name in classes)
    return False
