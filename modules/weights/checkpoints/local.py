"""Find a model on this machine, and tell which files it consists of."""

# os.path's checks are used because pathlib's raise for what cannot be read.
# ruff: noqa: PTH110, PTH113
import json
import os
import re
import time
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Final

from modules.storage.content import default_data_dir

CHECKPOINTS: Final = (".pth", ".gguf")
WEIGHTS: Final = ("model.safetensors", "pytorch_model.bin")  # in transformers' order of preference
TOKENIZER_FILES: Final = ("tokenizer*", "vocab*", "*.model")
WRITERS: Final = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")  # how text generators' class names end
_QUANTISED: Final = r"(?<![a-z0-9])([it]?q\d|mxfp4)"
_COMPANIONS: Final = r"mmproj|^(mtp|dflash|eagle3|dspark|ggml-vocab)-"  # image encoders, draft heads and test files


def suffix_of(name: str | Path) -> str:
    """Return a file name's suffix in lower case."""
    return PurePath(name).suffix.lower()


def weight_files(folder: Path) -> list[Path]:
    """Return the files that transformers will read weights from, whether or not each shard is there."""
    for name in WEIGHTS:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return [folder / shard for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    return []


def parts_of(name: str) -> list[str]:
    """Return the files that a checkpoint's name stands for. A split GGUF is named by its first."""
    if not (split := re.fullmatch(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", name, re.IGNORECASE)):
        return [name] if suffix_of(name) in CHECKPOINTS else []
    count = int(split[3]) if int(split[2]) == 1 else 0
    return [f"{split[1]}-{part:05}-of-{split[3]}{split[4]}" for part in range(1, count + 1)]


def is_model_file(name: str) -> bool:
    """Whether a file stands for a model, unlike a later part, an image encoder or an importance matrix."""
    last = name.rpartition("/")[2].lower()
    is_importance_matrix = "imatrix" in last and not re.search(_QUANTISED, last)
    return bool(parts_of(name)) and not (re.search(_COMPANIONS, last) or is_importance_matrix)


def files_of(path: Path) -> list[Path]:
    """Return the files that hold the weights of a checkpoint or a folder, whether or not each is there."""
    return list(map(path.with_name, parts_of(path.name) or [path.name])) if path.is_file() else weight_files(path)


def revision(path: Path) -> str:
    """Return the commit of a model from the Hub, and of any other the time at which its weights last changed."""
    if snapshot := re.search("/snapshots/([0-9a-f]{40})(/|$)", path.as_posix()):
        return snapshot[1]
    changed = max(file.stat().st_mtime for file in weight_files(path) or [path])
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(changed))


def is_complete(folder: Path, with_code: bool = False) -> bool:
    if not (config := folder / "config.json").is_file():
        return False
    weights = weight_files(folder)
    has_tokenizer = any(any(folder.glob(pattern)) for pattern in TOKENIZER_FILES)
    lacks_code = with_code and b"auto_map" in config.read_bytes() and not any(folder.glob("*.py"))
    return bool(weights) and all(path.is_file() for path in weights) and has_tokenizer and not lacks_code


def is_language_model(folder: Path) -> bool:
    """Whether a folder holds a whole language model, and not one of another tool."""
    with suppress(OSError, ValueError, KeyError, AttributeError, TypeError):
        classes = json.loads((folder / "config.json").read_bytes()).get("architectures") or WRITERS
        return is_complete(folder) and any(name.endswith(WRITERS) for name in classes)
    return False


def model_folder(model_dir: Path | None) -> Path:
    return Path(model_dir or default_data_dir() / "models").expanduser()


def find_local(name: str, model_dir: Path | None = None) -> Path | None:
    """Return the checkpoint or folder that a name means on this machine, if any."""
    if "://" in name:
        return None
    given = Path(name).expanduser()
    folder = model_folder(model_dir)
    for path in (given, folder / given, *(folder / f"{given}{suffix}" for suffix in CHECKPOINTS)):
        if name and os.path.exists(path):
            checkpoints = [] if os.path.isfile(path / "config.json") else checkpoints_in(path)
            return (checkpoints[0] if len(checkpoints) == 1 else path).absolute()
    return None


def checkpoints_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if is_model_file(path.name))


def is_gguf(path: Path) -> bool:
    """Whether a file is a GGUF: by its suffix, or by its magic, as Ollama's blobs have no suffix."""
    if not os.path.isfile(path):
        return False
    if suffix_of(path) in CHECKPOINTS:
        return suffix_of(path) == ".gguf"
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"GGUF"
    return False
