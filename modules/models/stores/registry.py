"""All the stores together: list their models, and find one by name."""

# os.path's checks are used because pathlib's raise for what cannot be read.
# ruff: noqa: PTH110, PTH113
import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from modules.models.stores.entry import Entry
from modules.models.stores.folders import own_models
from modules.models.stores.hub_cache import cached_models, snapshots
from modules.models.stores.llama_cpp import llama_cpp_models
from modules.models.stores.lm_studio import lm_studio_models
from modules.models.stores.ollama import ollama_models
from modules.weights.checkpoints.local import files_of, is_model_file
from modules.weights.checkpoints.tags import choose_gguf, repository_of, split_tag
from modules.weights.download.hub import cache_folder


def all_models(model_dir: Path) -> list[Entry]:
    """Return every model on this machine. Of two with one name, only that which the name loads is listed."""
    found: dict[str, Entry] = {}
    for entry in chain(own_models(model_dir), _by_repository(None), ollama_models()):
        found.setdefault(entry.name, entry)
    return sorted(found.values(), key=lambda entry: entry.name.casefold())


def find_by_file_name(name: str, model_dir: Path) -> Entry | None:
    """Return the one checkpoint in a subfolder or a store that has this bare file name, as the Model tab shows it."""
    if "/" in name or not is_model_file(name):
        return None
    found = [entry for entry in all_models(model_dir) if entry.path.name == name]
    return found[0] if len(found) == 1 and found[0].name != name else None


def find_stored(name: str) -> Entry | None:
    """Return the checkpoint that a name means in a store. It looks only where that name could be."""
    (untagged, tag), repository = split_tag(name), repository_of(name)
    if not repository or any(os.path.exists(each.path / "config.json") for each in snapshots(cache_folder(), name)):
        return None
    files = list(_by_repository(repository))
    named = (entry for entry in files if entry.name == name)
    if entry := next(chain(named, ollama_models(name)), None):
        return entry
    if untagged != repository:
        return None
    whole = [entry for entry in files if os.path.isfile(entry.path) and all(map(os.path.isfile, files_of(entry.path)))]
    sizes = {entry.name: sum(part.stat().st_size for part in files_of(entry.path)) for entry in whole}
    chosen = choose_gguf(sizes, tag, repository)
    return next(chain((entry for entry in whole if entry.name == chosen), ollama_models(f"hf.co/{name}")), None)


def _by_repository(repository: str | None) -> Iterator[Entry]:
    """Yield from the stores that are laid out by Hub repository: all their models, or one repository's."""
    yield from cached_models(cache_folder(), "hub", repository)
    yield from lm_studio_models(repository)
    yield from llama_cpp_models(repository)
