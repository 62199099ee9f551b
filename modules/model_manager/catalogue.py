"""The models and adapters on this machine: in the user's folders, and in the stores. It makes no request."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from modules.core.load_option_types import ModelKind
from modules.errors import InputError, TokenloomError
from modules.models.source import ModelSource
from modules.models.stores.entry import Entry
from modules.models.stores.hub_cache import snapshots
from modules.models.stores.registry import all_models
from modules.weights.checkpoints.adapters import Adapter, adapter_weights
from modules.weights.checkpoints.local import CHECKPOINTS, files_of, suffix_of
from modules.weights.checkpoints.tags import repository_of
from modules.weights.download.hub import cache_folder
from modules.weights.download.links import delete_from_link, is_from_link


@dataclass(frozen=True)
class Catalogue:
    """Lists and deletes the models and adapters in the user's folders and in the stores."""

    model_dir: Path
    lora_dir: Path

    @classmethod
    def under(cls, data_dir: Path, model_dir: Path | None = None, lora_dir: Path | None = None) -> Self:
        return cls(model_dir or data_dir / "models", lora_dir or data_dir / "loras")

    def models(self) -> list[Entry]:
        return all_models(self.model_dir)

    def adapters(self) -> list[Entry]:
        own = (Entry(path.name, path) for path in self.lora_dir.glob("*"))
        return sorted(entry for entry in (*own, *snapshots(cache_folder())) if adapter_weights(entry.path))

    def identity(self, name: str) -> str:
        return ModelSource.find(name, self.model_dir).identity

    def kind(self, name: str) -> ModelKind:
        return ModelSource.find(name, self.model_dir).kind

    def delete(self, name: str) -> None:
        """Delete a downloaded model or adapter, if it exists. The user's own files are refused."""
        entries = [entry for entry in (*self.models(), *self.adapters()) if entry.name == name]
        if not entries:
            return
        if not (entry := next(filter(is_downloaded, entries), None)):
            place = entries[0].program or "its folder"
            raise InputError(f"{name} was not downloaded here. Delete it from {place} yourself.")
        try:
            if entry.origin == "hub":
                _delete_from_cache(entry)
            else:
                for part in files_of(entry.path):
                    delete_from_link(part)
        except OSError as error:
            raise InputError(f"{name} cannot be deleted: {error.strerror}.") from error


def is_downloaded(entry: Entry) -> bool:
    """Whether it is ours to delete."""
    return entry.origin == "hub" or (entry.origin == "folder" and is_from_link(entry.path))


def base_of(adapter: Entry) -> str:
    """Return the name of an adapter's base model, or "" if its config cannot be read."""
    with suppress(TokenloomError):
        return Adapter.read(adapter.name, adapter.path).config.base_model_name_or_path
    return ""


def _delete_from_cache(entry: Entry) -> None:
    """Delete a model's files from the Hub's cache. Other checkpoints in the same repository stay."""
    from huggingface_hub import scan_cache_dir

    cache, wanted = scan_cache_dir(cache_folder()), ("model", repository_of(entry.name))
    if not (own := next((each for each in cache.repos if (each.repo_type, each.repo_id) == wanted), None)):
        raise InputError(f"{entry.name} cannot be deleted: its folder in {cache_folder()} is damaged.")
    main = own.refs["main"]
    if entry.path.is_file():
        files = [file for file in main.files if file.file_path in files_of(entry.path)]
    else:
        files = [file for file in main.files if suffix_of(file.file_name) not in CHECKPOINTS]
    cache = replace(cache, repos=frozenset([own]))  # a copy of a repository has the same commits
    plan = cache.delete_revisions(main.commit_hash) if len(files) == len(main.files) else cache.delete_files(*files)
    plan.execute()
