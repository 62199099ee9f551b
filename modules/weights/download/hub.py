"""Fetch models from the Hugging Face Hub: only the files that are needed, and no request at all once they are here."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Final, NamedTuple
from urllib.parse import unquote, urlsplit

from modules.errors import InputError, ModelError, TokenloomError, describe
from modules.storage.content import write_atomically
from modules.weights.checkpoints import adapters
from modules.weights.checkpoints.local import (
    CHECKPOINTS,
    TOKENIZER_FILES,
    WEIGHTS,
    is_complete,
    is_model_file,
    parts_of,
    suffix_of,
)
from modules.weights.checkpoints.sizes import Preflight
from modules.weights.checkpoints.tags import choose_gguf, repository_of, split_tag
from modules.weights.download.progress import ProgressTracker, Report
from modules.weights.download.resuming import UNFINISHED, RemoteFile, download
from modules.weights.download.retrying import refusal, retrying
from modules.weights.download.staging import Staging

logger = logging.getLogger(__name__)

_FILES_NAMED: Final = 12  # in an error, the smallest first
_HOSTS: Final = ("huggingface.co", "www.huggingface.co", "hf.co")
_SMALL_FILES: Final = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja")
_TEMPLATES: Final = "additional_chat_templates/*.jinja"


class _File(NamedTuple):
    """A file of one commit. The cache stores it under its `etag`."""

    name: str
    url: str
    size: int
    etag: str

    @property
    def is_weights(self) -> bool:
        return not _matches(self.name, (*_SMALL_FILES, "*.py"))

    @property
    def is_resumable(self) -> bool:
        return self.is_weights and bool(re.fullmatch("[0-9a-f]{40,64}", self.etag))


class NoModelError(ModelError):
    """The name stands for no one model, but for one of the repository's `checkpoints`, given by name and size."""

    def __init__(self, name: str, sizes: dict[str, int]) -> None:
        repository, tag = split_tag(name)
        models = filter(is_model_file, sizes)
        self.checkpoints = {file: sum(sizes.get(part, 0) for part in parts_of(file)) for file in models}
        has_rwkv = any(suffix_of(file) == ".pth" for file in self.checkpoints)  # those are different models
        file = choose_gguf(self.checkpoints, tag) if tag or not has_rwkv else None
        self.chosen = file and f"{repository}/{file}"
        """The file that the name means, unless the user must choose."""
        self.reason = f"The file for {name}." if tag else "The best that fits. For another, add a tag such as :Q4_K_M."
        lack = f"has no GGUF file with the tag {tag}" if tag else "holds no transformers model"
        files = sorted(self.checkpoints, key=lambda file: (self.checkpoints[file], file))[:_FILES_NAMED]
        advice = f" Name one of its files, as in {repository}/{', '.join(files)}." if files else ""
        super().__init__(f"{repository} {lack}.{advice}")


def disable_telemetry() -> None:
    """Turn the Hub client's telemetry off. Call it before that client is first imported."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def hub_name(text: str) -> str:
    """Return the id that a link to the Hub stands for. Anything else stays as it is."""
    link = re.fullmatch(r"(?:https?://)?([^/]+)(/.*)", text := text.strip(), re.IGNORECASE)
    mirror = urlsplit(os.environ.get("HF_ENDPOINT", "")).netloc
    if not link or link[1].lower() not in (*_HOSTS, mirror):
        return text
    parts = unquote(re.split("[?#]", link[2])[0]).strip("/").split("/")
    if parts[2:3] in (["tree"], ["blob"], ["resolve"]) and parts[3:4] not in ([], ["main"]):
        raise InputError(f"Only a repository's main branch can be downloaded, not {parts[3]}.")
    return "/".join(parts[:2] + (parts[4:] if suffix_of(parts[-1]) in CHECKPOINTS else []))


def fetch(name: str, report: Report, with_code: bool = False, preflight: Preflight | None = None) -> Path:
    """Like `fetch_exactly`, but OWNER/REPOSITORY:TAG and a repository of GGUF files mean one of its files."""
    try:
        return fetch_exactly(name, report, with_code, preflight)
    except NoModelError as error:
        if not error.chosen:
            raise
        logger.info("Chose %s. %s", error.chosen, error.reason)
        return fetch_exactly(error.chosen, report, with_code, preflight)


def fetch_exactly(name: str, report: Report, with_code: bool = False, preflight: Preflight | None = None) -> Path:
    """Return the path of a repository's model or adapter, or of OWNER/REPOSITORY/FILE, downloading it if need be."""
    untagged, tag = split_tag(name)
    parts, is_checkpoint = untagged.split("/"), suffix_of(untagged) in CHECKPOINTS
    if re.match(r"[\w.-]+:\d+(/|$)", name):
        raise ModelError(f"there is no such file or folder. If it is a server, write http://{name}.")
    if name.startswith(("/", ".", "~")) or "\\" in name or ".." in parts or is_checkpoint != (len(parts) > 2):
        raise ModelError("there is no such file or folder.")
    if untagged != name and len(parts) == 1:
        raise ModelError("there is no such file or folder, and no such model in Ollama's store.")
    if is_checkpoint:
        return fetch_file(repository_of(name), "/".join(parts[2:]), report, preflight)
    if tag:
        with _hub(untagged) as hub:
            raise NoModelError(name, _list_files(hub, untagged, ProgressTracker(name, report)))
    return fetch_model(untagged, report, with_code, preflight)


def fetch_model(repository: str, report: Report, with_code: bool = False, preflight: Preflight | None = None) -> Path:
    """Return the folder of a transformers model or a LoRA adapter, downloading it if need be."""
    with _hub(repository) as hub:
        for name in ("config.json", adapters.CONFIG):
            if isinstance(config := hub.try_to_load_from_cache(repository, name), str):
                folder = Path(config).parent
                if is_complete(folder, with_code) or adapters.adapter_weights(folder):
                    return folder
        tracker = ProgressTracker(repository, report)
        names = _needed_files(repository, _list_files(hub, repository, tracker), with_code)
        return _Fetch(hub, repository, names, tracker).run(hub_staging(repository), preflight)


def fetch_file(repository: str, name: str, report: Report = lambda _: None, preflight: Preflight | None = None) -> Path:
    with _hub(repository) as hub:
        parts, source = parts_of(name) or [name], f"{repository}/{name}"
        if all(isinstance(hub.try_to_load_from_cache(repository, part), str) for part in parts):
            return Path(hub.try_to_load_from_cache(repository, name))
        # The first part comes last, as it stands for them all.
        fetching = _Fetch(hub, repository, parts[::-1], ProgressTracker(source, report))
        return fetching.run(hub_staging(source), preflight) / name


def cache_folder() -> Path:
    disable_telemetry()
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def hub_staging(name: str) -> Staging:
    """Return the staging folder for a repository's id, or for OWNER/REPOSITORY/FILE."""
    folder = _repository_folder(repository_of(name))
    return Staging.of(name, folder / ".downloads", folder.with_name(".locks") / folder.name)


def _repository_folder(repository: str) -> Path:
    return cache_folder() / f"models--{re.sub(r'[^A-Za-z0-9._-]', '--', repository)}"


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _list_files(hub: ModuleType, repository: str, tracker: ProgressTracker) -> dict[str, int]:
    info = retrying(partial(hub.HfApi().model_info, repository, files_metadata=True), tracker)
    return {file.rfilename: file.size or 0 for file in info.siblings}


def _needed_files(repository: str, sizes: dict[str, int], with_code: bool) -> list[str]:
    """Return the files to fetch. Weights come last, so that a folder with all of them has everything else too."""
    names = [name for name in sizes if "/" not in name or fnmatch(name, _TEMPLATES)]
    shards = ([name for name in names if fnmatch(name, weights.replace(".", "*."))] for weights in WEIGHTS)
    if "config.json" in names and (weights := next(filter(None, shards), [])):
        if not any(_matches(name, TOKENIZER_FILES) for name in names):
            raise ModelError("its tokenizer files are missing.")
        patterns = (*_SMALL_FILES, "*.py") if with_code else _SMALL_FILES
        return [name for name in names if _matches(name, patterns)] + weights
    if adapters.CONFIG in names and (weights := [name for name in adapters.WEIGHTS if name in names]):
        return [adapters.CONFIG, weights[0]]
    raise NoModelError(repository, sizes)


class _Fetch:
    """Some files of one commit, on their way into the cache. Nothing goes in until all the weights have arrived."""

    def __init__(self, hub: ModuleType, repository: str, names: list[str], tracker: ProgressTracker) -> None:
        self._hub, self._repository, self._tracker = hub, repository, tracker
        self._folder, self._commit = _repository_folder(repository), "main"
        self._files = list(map(self._describe, names))
        self._total = sum(file.size for file in self._files)

    def run(self, staging: Staging, preflight: Preflight | None) -> Path:
        """Download the files, and return the commit's folder."""
        snapshot, blobs = self._folder / "snapshots" / self._commit, self._folder / "blobs"
        if preflight:
            self._check(preflight)
        with staging.held(self._tracker):
            missing = [f for f in self._files if not ((snapshot / f.name).exists() or (blobs / f.etag).is_file())]
            staged = {file: staging.folder / file.etag for file in missing if file.is_resumable}
            for path in staging.folder.iterdir():
                if path.with_suffix("") not in staged.values():  # the file has changed on the Hub
                    path.unlink()
            for file in staged:  # earlier versions kept unfinished files among the blobs
                with suppress(FileNotFoundError):
                    (blobs / (file.etag + UNFINISHED)).rename(staging.folder / (file.etag + UNFINISHED))
            staging.require_disk(sum(file.size for file in missing) - staging.size)
            done = self._total - sum(file.size for file in missing if file.is_weights)
            for file, path in staged.items():
                self._download(file, path, done)
                done += file.size
            for file in self._files:
                self._link(file, staged.get(file))
            write_atomically(self._folder / "refs" / "main", self._commit.encode())
        self._tracker.advance(self._total, self._total)
        return snapshot

    def _describe(self, name: str) -> _File:
        """Fetch a file's metadata. The first answer pins the commit for the other files."""
        url = partial(self._hub.hf_hub_url, self._repository, name)
        metadata = retrying(partial(self._hub.get_hf_file_metadata, url(revision=self._commit)), self._tracker)
        if not re.fullmatch("[0-9a-f]{40}", metadata.commit_hash or ""):
            raise ModelError("something other than the Hub answered, such as a network's sign-in page.")
        self._commit = metadata.commit_hash
        return _File(name=name, url=url(revision=self._commit), size=metadata.size or 0, etag=metadata.etag or "")

    def _check(self, preflight: Preflight) -> None:
        size, last = sum(file.size for file in self._files if file.is_weights), self._files[-1].name
        if suffix_of(last) in CHECKPOINTS:
            preflight(Path(last), size)
        elif config := next((file for file in self._files if file.name == "config.json"), None):
            with TemporaryDirectory() as folder:
                self._download(config, Path(folder, config.name), 0)
                preflight(Path(folder), size)

    def _download(self, file: _File, path: Path, before: int) -> None:
        sha256 = file.etag if file.is_resumable and len(file.etag) == 64 else None
        source = RemoteFile(url=file.url, name=file.name, headers=self._hub.utils.build_hf_headers(), sha256=sha256)
        download(source, path, self._tracker, lambda done, _: self._tracker.advance(before + done, self._total))

    def _link(self, file: _File, staged: Path | None) -> None:
        """Add a file to the snapshot through the Hub's client, which finds a staged one among its blobs."""
        blob = self._folder / "blobs" / file.etag
        if staged and staged.exists():  # two files with the same bytes are staged as one
            blob.parent.mkdir(exist_ok=True)
            staged.replace(blob)
        path = Path(self._hub.hf_hub_download(self._repository, file.name, revision=self._commit))
        if staged and not path.is_symlink():  # without links, as on Windows, the client has made a copy
            blob.unlink(missing_ok=True)


@contextmanager
def _hub(repository: str) -> Iterator[ModuleType]:
    """Yield the Hub's client, with its errors put in plain words."""
    disable_telemetry()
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
        raise ModelError(f"it is not on this machine, and the Hub {refusal(error.response.status_code)}") from error
    except Exception as error:
        raise ModelError(f"it is not on this machine, and the Hub did not supply it ({describe(error)}).") from error
