"""Fetch models from the Hugging Face Hub: only the files that are needed, and no request at all once they are here."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Final
from urllib.parse import unquote, urlsplit

from modules.checkpoints import adapters
from modules.checkpoints.local import CHECKPOINTS, WEIGHTS, is_complete, parts_of
from modules.checkpoints.resuming import download
from modules.errors import InputError, ModelError, TokenloomError, describe
from modules.memory import amount

_HOSTS: Final = ("huggingface.co", "www.huggingface.co", "hf.co")
_SMALL_FILES: Final = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja")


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


class NoModelError(ModelError):
    """The repository has only `checkpoints`, by name and size, and the user must choose one."""

    def __init__(self, repository: str, checkpoints: dict[str, int]) -> None:
        advice = f" Name one of its files, as in {repository}/{max(checkpoints)}." if checkpoints else ""
        super().__init__(f"{repository} holds no transformers model.{advice}")
        self.checkpoints = checkpoints


def keep_private() -> None:
    """The Hub's client reads this when it is first imported."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def hub_name(text: str) -> str:
    """The id that a link to the Hub stands for. Anything else stays as it is."""
    link = re.fullmatch(r"(?:https?://)?([^/]+)(/.*)", text := text.strip(), re.IGNORECASE)
    mirror = urlsplit(os.environ.get("HF_ENDPOINT", "")).netloc
    if not link or link[1].lower() not in (*_HOSTS, mirror):
        return text
    parts = unquote(re.split("[?#]", link[2])[0]).strip("/").split("/")
    if parts[2:3] in (["tree"], ["blob"], ["resolve"]) and parts[3:4] not in ([], ["main"]):
        raise InputError(f"Only a repository's main branch can be downloaded, not {parts[3]}.")
    return "/".join(parts[:2] + (parts[4:] if parts[-1].endswith(CHECKPOINTS) else []))


def fetch(name: str, report: Report, with_code: bool = False) -> Path:
    """A repository's model or adapter, or the checkpoint OWNER/REPOSITORY/FILE."""
    parts, is_checkpoint = name.split("/"), name.endswith(CHECKPOINTS)
    if name.startswith(("/", ".", "~")) or "\\" in name or ".." in parts or is_checkpoint != (len(parts) > 2):
        raise ModelError("there is no such file or folder.")
    if is_checkpoint:
        return fetch_file("/".join(parts[:2]), "/".join(parts[2:]), report)
    return fetch_model(name, report, with_code)


def fetch_model(repository: str, report: Report, with_code: bool = False) -> Path:
    """The folder of a transformers model, or of a LoRA adapter."""
    with _hub(repository) as hub:
        for name in ("config.json", adapters.CONFIG):
            if isinstance(config := hub.try_to_load_from_cache(repository, name), str):
                folder = Path(config).parent
                if is_complete(folder, with_code) or adapters.adapter_weights(folder):
                    return folder
        info = hub.HfApi().model_info(repository, files_metadata=True)
        sizes = {file.rfilename: file.size or 0 for file in info.siblings}
        needed = {
            name: sizes[name] or _size(hub, repository, name) for name in _needed_files(repository, sizes, with_code)
        }
        return _fetch_files(hub, repository, needed, report).parent


def fetch_file(repository: str, name: str, report: Report = lambda _: None) -> Path:
    with _hub(repository) as hub:
        parts = parts_of(name) or [name]
        if all(isinstance(hub.try_to_load_from_cache(repository, part), str) for part in parts):
            return Path(hub.try_to_load_from_cache(repository, name))
        sizes = {part: _size(hub, repository, part) for part in parts[::-1]}
        return _fetch_files(hub, repository, sizes, report)  # the first part comes last, as it stands for them all


def cache_folder() -> Path:
    keep_private()
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def repository_folder(repository: str) -> Path:
    return cache_folder() / f"models--{repository.replace('/', '--')}"


def require_disk(folder: Path, size: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if size > (free := shutil.disk_usage(folder).free):
        raise ModelError(f"it is too large: it needs {amount(size)} more in {folder}, which has {amount(free)} free.")


def _needed_files(repository: str, sizes: dict[str, int], with_code: bool) -> list[str]:
    """Weights come last, so that a folder with all its weights has everything else too."""
    names = [name for name in sizes if "/" not in name]
    shards = ([name for name in names if fnmatch(name, weights.replace(".", "*."))] for weights in WEIGHTS)
    if "config.json" in names and (weights := next(filter(None, shards), [])):
        patterns = (*_SMALL_FILES, "*.py") if with_code else _SMALL_FILES
        return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)] + weights
    if adapters.CONFIG in names and (weights := [name for name in adapters.WEIGHTS if name in names]):
        return [adapters.CONFIG, weights[0]]
    raise NoModelError(
        repository, {name: sum(sizes.get(part, 0) for part in parts_of(name)) for name in filter(parts_of, sizes)}
    )


def _size(hub: Any, repository: str, name: str) -> int:
    """Mirrors of the Hub often list files without it."""
    return int(hub.get_hf_file_metadata(hub.hf_hub_url(repository, name)).size or 0)


def _fetch_files(hub: Any, repository: str, sizes: dict[str, int], report: Report) -> Path:
    """Returns the last."""
    blobs, done, total = repository_folder(repository) / "blobs", 0, sum(sizes.values())
    require_disk(cache_folder(), total - sum(blob.stat().st_size for blob in blobs.glob("*")))
    for name, size in sizes.items():
        report(Progress("downloading", done, total))
        is_large = not any(fnmatch(name, pattern) for pattern in (*_SMALL_FILES, "*.py"))
        blob = _fetch_blob(hub, repository, name, report, done, total) if is_large else None
        path = Path(hub.hf_hub_download(repository, name))
        if blob and not path.is_symlink():  # without links, as on Windows, the client has made a copy
            blob.unlink()
        done += size
    report(Progress("downloading", done, total))
    return path


def _fetch_blob(hub: Any, repository: str, name: str, report: Report, before: int, total: int) -> Path | None:
    """Put a file where the Hub's client will find that it already has it."""
    if isinstance(hub.try_to_load_from_cache(repository, name), str):
        return None
    facts = hub.get_hf_file_metadata(hub.hf_hub_url(repository, name))
    if not re.fullmatch("[0-9a-f]{40,64}", etag := facts.etag or ""):
        return None
    url, blob = (
        hub.hf_hub_url(repository, name, revision=facts.commit_hash),
        repository_folder(repository) / "blobs" / etag,
    )

    def advance(done: int, _: int) -> None:
        report(Progress("downloading", before + done, total))

    download(url, blob, advance, hub.utils.build_hf_headers(), sha256=etag if len(etag) == 64 else None)
    return blob


@contextmanager
def _hub(repository: str) -> Iterator[Any]:
    """The Hub's client, with its errors put in plain words."""
    keep_private()
    import huggingface_hub
    from huggingface_hub import errors

    try:
        yield huggingface_hub
    except TokenloomError:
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
