"""Downloads that run beside the loaded model. One that is cancelled, or cut off by a restart, keeps its bytes."""

import logging
import shutil
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path, PurePosixPath
from typing import Literal
from urllib.parse import unquote, urlsplit

from modules.checkpoints.hub import NoModelError, Progress, Report, fetch, hub_name, repository_folder, require_disk
from modules.checkpoints.local import CHECKPOINTS
from modules.checkpoints.resuming import UNFINISHED, download
from modules.content import file_name
from modules.errors import InputError, ModelError, TokenloomError, describe
from modules.remote.address import is_url, public_name
from modules.store import StorageError, Store

logger = logging.getLogger(__name__)


@dataclass
class Download:
    name: str
    state: Literal["running", "cancelled", "failed", "done"]
    done: int = 0
    total: int = 0
    speed: float = 0
    """Bytes a second."""
    error: str | None = None
    choices: dict[str, int] = field(default_factory=dict)
    """The files to choose from, with their sizes, if the repository is not one model."""


class _CancelledError(TokenloomError):
    pass


class Downloads:
    def __init__(self, store: Store, model_dir: Path, with_code: bool = False) -> None:
        self._store, self._model_dir, self._with_code = store, model_dir, with_code
        self._lock = threading.Lock()
        self._links: dict[str, str] = {}  # with their secrets, which are neither shown nor stored
        unfinished = store.preference("downloads", {}).items()
        self._all = {name: Download(name, "cancelled", done, total) for name, (done, total) in unfinished}

    def all(self) -> list[Download]:
        return list(self._all.values())

    def start(self, text: str) -> str:
        """Or resume. `text` is a Hub id, a link to the Hub, or a link to a checkpoint. Returns the download's name."""
        if not (source := hub_name(text)):
            raise InputError("Give a Hub id such as HuggingFaceTB/SmolLM2-360M-Instruct, or a link.")
        name = public_name(source)
        if is_url(name) and not name.endswith(CHECKPOINTS):
            raise InputError("A link must lead to the Hugging Face Hub, or to a .gguf or .pth file.")
        with self._lock:
            if (earlier := self._all.get(name, Download(name, "done"))).state != "running":
                source = self._links[name] = self._links.get(name, name) if source == name else source
                job = self._all[name] = Download(name, "running", earlier.done, earlier.total)
                threading.Thread(target=self._run, args=(job, source), name="download", daemon=True).start()
        self._save()
        return name

    def cancel(self, name: str) -> None:
        if (job := self._all.get(name)) and job.state == "running":
            job.state = "cancelled"
            self._save()

    def discard(self, name: str) -> None:
        """Take it off the list, and delete what is unfinished of it."""
        self.cancel(name)
        if (job := self._all.pop(name, None)) and job.state != "done":
            if is_url(name):
                shutil.rmtree(self._holding_folder(name), ignore_errors=True)
            elif job.total and not any(_repository(other) == _repository(name) for other in self._unfinished()):
                for partial in (repository_folder(_repository(name)) / "blobs").glob(f"*{UNFINISHED}"):
                    partial.unlink(missing_ok=True)
        self._save()

    def _run(self, job: Download, source: str) -> None:
        marked: tuple[float, int | None] = time.monotonic(), None

        def report(progress: Progress) -> None:
            nonlocal marked
            if job.state != "running":
                raise _CancelledError
            job.done, job.total = progress.done, progress.total
            if (seconds := time.monotonic() - marked[0]) > 1:
                job.speed = 0 if marked[1] is None else (job.done - marked[1]) / seconds
                marked = time.monotonic(), job.done

        try:
            self._fetch_link(source, report) if is_url(source) else fetch(source, report, self._with_code)
            job.state = "done"
        except Exception as error:
            if job.state == "running":
                job.choices = error.checkpoints if isinstance(error, NoModelError) else {}
                job.error, job.state = f"Cannot download {job.name}: {describe(error)}", "failed"
                logger.error("%s", job.error)
        self._save()

    def _fetch_link(self, url: str, report: Report) -> None:
        from huggingface_hub.errors import HfHubHTTPError

        given = PurePosixPath(unquote(urlsplit(url).path))
        target = self._model_dir / f"{file_name(given.stem)}{given.suffix}"
        if target.exists():
            raise ModelError(f"there is already a {target.name} in {self._model_dir}.")
        held = self._holding_folder(public_name(url)) / target.name

        def advance(done: int, total: int) -> None:
            require_disk(held.parent, total - done)
            report(Progress("downloading", done, total))

        try:
            download(url, held, advance, headers={})
        except HfHubHTTPError as error:
            raise ModelError(f"the server refused it with status {error.response.status_code}.") from error
        held.rename(target)
        shutil.rmtree(held.parent)

    def _holding_folder(self, link: str) -> Path:
        return self._model_dir / ".downloads" / sha256(link.encode(errors="replace")).hexdigest()[:16]

    def _unfinished(self) -> dict[str, tuple[int, int]]:
        jobs = (job for job in self.all() if job.state != "done" and (job.state != "failed" or job.done))
        return {job.name: (job.done, job.total) for job in jobs}

    def _save(self) -> None:
        with self._lock, suppress(StorageError):
            self._store.prefer("downloads", self._unfinished())


def _repository(name: str) -> str:
    return "/".join(name.split("/")[:2])
