"""A cache in Hugging Face's layout, which llama.cpp uses too: models--OWNER--NAME/snapshots/COMMIT/FILE."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from modules.models.stores.entry import Entry, Origin
from modules.models.stores.folders import checkpoints_under, children
from modules.weights.checkpoints.local import is_language_model


def snapshots(cache: Path, repository: str | None = None) -> Iterator[Entry]:
    """Yield the main revision of each cached repository, or of one."""
    for folder in children(cache, repository and f"models--{repository.replace('/', '--')}"):
        kind, *name = folder.name.split("--")
        with suppress(OSError, ValueError):
            if kind == "models":
                commit = (folder / "refs" / "main").read_text(encoding="ascii").strip()
                yield from (Entry("/".join(name), path, "hub") for path in children(folder / "snapshots", commit))


def cached_models(cache: Path, origin: Origin, repository: str | None = None) -> Iterator[Entry]:
    for snapshot in snapshots(cache, repository):
        if origin == "hub" and is_language_model(snapshot.path):
            yield snapshot
        yield from checkpoints_under(snapshot.path, snapshot.path, origin, f"{snapshot.name}/")
