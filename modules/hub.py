"""Fetch models from the Hugging Face Hub: only the files that are needed, and no request at all once they are here."""

import io
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Final

from modules.errors import ModelError, describe

_SMALL_FILES: Final = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja")
_WEIGHTS: Final = ("model.safetensors", "pytorch_model.bin")  # in transformers' order of preference
_TOKENIZER_FILES: Final = ("tokenizer*", "vocab*", "*.model")


@dataclass(frozen=True)
class Progress:
    """A stage of getting a model ready: "downloading", with bytes, or "loading"."""

    stage: str
    done: int = 0
    total: int = 0

    def __str__(self) -> str:
        return (
            f"{self.stage}, {self.done / 1e6:,.0f} of {self.total / 1e6:,.0f} MB" if self.total >= 1e6 else self.stage
        )


Report = Callable[[Progress], None]


def keep_private() -> None:
    """The Hub's client reads this when it is first imported."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers will read weights from, whether or not each shard is there."""
    for name in _WEIGHTS:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return [folder / shard for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    return []


def fetch_model(repository: str, report: Report, with_code: bool = False) -> Path:
    """The folder of a transformers model."""
    with _hub(repository) as hub:
        config = hub.try_to_load_from_cache(repository, "config.json")
        if isinstance(config, str) and _is_complete(Path(config).parent, with_code):
            return Path(config).parent
        info = hub.model_info(repository, files_metadata=True)
        sizes = {file.rfilename: file.size or 0 for file in info.siblings if "/" not in file.rfilename}
        names = _needed_files(repository, list(sizes), with_code)
        done, total = 0, sum(sizes[name] for name in names)
        for name in names:
            path = hub.hf_hub_download(repository, name, tqdm_class=_reporting_bar(report, done, total))
            done += sizes[name]
        return Path(path).parent


def fetch_file(repository: str, name: str, report: Report = lambda _: None) -> Path:
    with _hub(repository) as hub:
        cached = hub.try_to_load_from_cache(repository, name)
        if isinstance(cached, str):
            return Path(cached)
        return Path(hub.hf_hub_download(repository, name, tqdm_class=_reporting_bar(report, 0, 0)))


def downloaded_models() -> list[str]:
    keep_private()
    from huggingface_hub import errors, scan_cache_dir

    try:
        repositories = scan_cache_dir().repos
    except errors.CacheNotFound:
        return []
    mains = ((each.repo_id, each.refs.get("main")) for each in repositories if each.repo_type == "model")
    return [name for name, main in mains if main and _is_complete(main.snapshot_path, with_code=False)]


def _is_complete(folder: Path, with_code: bool) -> bool:
    weights = weight_files(folder)
    has_tokenizer = any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES)
    lacks_code = with_code and b"auto_map" in (folder / "config.json").read_bytes() and not any(folder.glob("*.py"))
    return bool(weights) and all(path.is_file() for path in weights) and has_tokenizer and not lacks_code


def _needed_files(repository: str, names: list[str], with_code: bool) -> list[str]:
    """Weights come last, so that a folder with all its weights has everything else too."""
    shards = ([name for name in names if fnmatch(name, weights.replace(".", "*."))] for weights in _WEIGHTS)
    weights = next(filter(None, shards), [])
    if "config.json" not in names or not weights:
        checkpoints = [name for name in names if name.endswith((".pth", ".gguf"))]
        advice = f" Name one of its files, as in {repository}/{max(checkpoints)}." if checkpoints else ""
        raise ModelError(f"{repository} holds no transformers model.{advice}")
    patterns = (*_SMALL_FILES, "*.py") if with_code else _SMALL_FILES
    return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)] + weights


def _reporting_bar(report: Report, before: int, total: int) -> type:
    from tqdm import tqdm

    class ReportingBar(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"file": io.StringIO(), "disable": False})

        def display(self, *_: Any, **__: Any) -> None:
            report(Progress("downloading", before + int(self.n), total or int(self.total or 0)))

    return ReportingBar


@contextmanager
def _hub(repository: str) -> Iterator[Any]:
    """The Hub's client, with its errors put in plain words."""
    keep_private()
    import huggingface_hub
    from huggingface_hub import errors

    try:
        yield huggingface_hub
    except ModelError:
        raise
    except errors.GatedRepoError as error:
        raise ModelError(f"{repository} is gated. Accept its terms on the Hub, then run `hf auth login`.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelError(f"there is no such file or folder, and the Hub has no public model {repository}.") from error
    except errors.RemoteEntryNotFoundError as error:
        raise ModelError(f"{repository} on the Hub has no such file.") from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        raise ModelError(f"it is not on this machine, and the Hub refused it with status {status}.") from error
    except Exception as error:
        raise ModelError(f"it is not on this machine, and the Hub did not supply it ({describe(error)}).") from error
