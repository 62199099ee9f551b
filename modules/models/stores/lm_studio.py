"""LM Studio's folder of models: PUBLISHER/REPOSITORY/FILE. Its MLX models do not run here, and are left out."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from modules.core.files import as_text, read_mapping
from modules.errors import InputError
from modules.models.stores.entry import Entry
from modules.models.stores.folders import checkpoints_under, children, descendants


def lm_studio_models(repository: str | None = None) -> Iterator[Entry]:
    root = _models_folder()
    for folder in descendants(root, *repository.split("/")) if repository else [root]:
        yield from checkpoints_under(folder, root, "LM Studio")


def _models_folder() -> Path:
    home = _home()
    with suppress(InputError):
        if moved := as_text(read_mapping(home / "settings.json").get("downloadsFolder")):
            return home / moved
    return home / "models"


def _home() -> Path:
    if given := os.environ.get("LMSTUDIO_HOME"):
        return Path(given).absolute()
    with suppress(OSError, ValueError):
        return Path.home() / (Path.home() / ".lmstudio-home-pointer").read_text(encoding="utf-8").strip()
    older = Path.home() / ".cache" / "lm-studio"
    return older if children(older) else Path.home() / ".lmstudio"
