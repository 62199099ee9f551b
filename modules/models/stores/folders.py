"""Find the models at any depth under a folder. What cannot be read counts as empty."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from modules.models.stores.entry import Entry, Origin
from modules.weights.checkpoints.local import CHECKPOINTS, WEIGHTS, is_language_model, is_model_file, suffix_of


def children(folder: Path, name: str | None = None) -> list[Path]:
    """Return what is in a folder and not hidden. With `name`, only what has that name in any letter case."""
    with suppress(OSError, ValueError):
        names = sorted(each for each in os.listdir(folder) if not each.startswith("."))  # noqa: PTH208
        return [folder / each for each in names if name is None or each.casefold() == name.casefold()]
    return []


def descendants(folder: Path, *names: str | None) -> list[Path]:
    """Return the paths that have these names, level by level. None stands for any name."""
    paths = [folder]
    for name in names:
        paths = [child for path in paths for child in children(path, name)]
    return paths


def checkpoints_under(folder: Path, root: Path, origin: Origin, prefix: str = "") -> list[Entry]:
    """Return the single-file models under `folder`, named by their path from `root`."""
    paths = (path for _, files in _walk(folder) for path in files if is_model_file(path.name))
    return [Entry(prefix + path.relative_to(root).as_posix(), path, origin) for path in paths]


def own_models(root: Path) -> Iterator[Entry]:
    """Yield the models in the user's model folder."""
    model_folders: set[Path] = set()
    for folder, files in _walk(root):
        name, is_top = folder.relative_to(root).as_posix(), folder.parent == root
        checkpoints = [path for path in files if is_model_file(path.name)]
        if folder != root and _is_model_folder(folder, files, is_top):
            model_folders.add(folder)
            yield Entry(name, folder)
        if model_folders.intersection([folder, *folder.parents]):  # a .pth there is a trainer's, not RWKV
            checkpoints = [path for path in checkpoints if suffix_of(path) == ".gguf"]
        is_named_by_folder = is_top and folder / "config.json" not in files
        if checkpoints and is_named_by_folder and sum(suffix_of(path) in CHECKPOINTS for path in files) == 1:
            yield Entry(name, checkpoints[0])
        else:
            yield from (Entry(path.relative_to(root).as_posix(), path) for path in checkpoints)


def _is_model_folder(folder: Path, files: list[Path], is_top: bool) -> bool:
    """Whether to list a folder as a transformers model. At the top a broken one is listed too, so that it is seen."""
    if folder / "config.json" not in files:
        return False
    if not is_top:
        return is_language_model(folder)
    has_weights = any(path.name.startswith(WEIGHTS) for path in files)
    return has_weights or not any(suffix_of(path) == ".gguf" for path in files)  # GGUF repositories often have a config


def _walk(root: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Yield each folder with its files, nearest first. Links are followed, but no folder is descended twice."""
    real_root = Path(os.path.realpath(root))
    waiting, descended = deque([root]), set[Path]()
    while waiting:
        folder = waiting.popleft()
        real = Path(os.path.realpath(folder))
        is_alias = folder.parent == root  # the user may have given one model two names
        if (folder != root and real_root.is_relative_to(real)) or (real in descended and not is_alias):
            continue
        paths = children(folder)
        yield folder, list(filter(os.path.isfile, paths))
        if real not in descended:
            descended.add(real)
            waiting.extend(filter(os.path.isdir, paths))
