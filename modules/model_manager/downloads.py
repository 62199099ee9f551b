"""Downloads that run beside the loaded model. One that is cancelled, or cut off by a restart, keeps its bytes."""

import logging
import threading
import time
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal

from modules.backends.preflight import preflight
from modules.core.load_options import LoadOptions
from modules.errors import InputError, TokenloomError, describe
from modules.models.drafts.choice import DraftChoice
from modules.models.remote.address import is_url, public_name, with_scheme
from modules.storage.database import StorageError, Store
from modules.weights.checkpoints.local import CHECKPOINTS, suffix_of
from modules.weights.download.hub import NoModelError, fetch_exactly, hub_name, hub_staging
from modules.weights.download.links import fetch_link, link_staging, link_target
from modules.weights.download.progress import Progress, ProgressTracker, Report
from modules.weights.download.staging import Staging

logger = logging.getLogger(__name__)


@dataclass
class Download:
    """One row of the Model tab's list of downloads."""

    name: str
    model: str
    """What the catalogue calls it once it is here."""
    state: Literal["running", "cancelled", "failed", "done"]
    done: int = 0
    total: int = 0
    speed: float = 0
    """Bytes a second."""
    retry_in: int = 0
    error: str | None = None
    note: str = ""
    """Why it is downloaded, if the user did not give this very name."""
    choices: dict[str, int] = field(default_factory=dict)
    """The files to choose from, with their sizes, if the repository is not one model."""


class _CancelledError(TokenloomError):
    pass


class Downloads:
    """The list of downloads. Each runs on a thread of its own, and unfinished ones survive a restart."""

    def __init__(
        self,
        store: Store,
        model_dir: Path,
        options: LoadOptions | None = None,
        on_done: Callable[[str], None] = lambda model: None,
    ) -> None:
        """`options` are those of every model, and decide which ones could run."""
        self._store, self._model_dir, self._options, self._on_done = store, model_dir, options or LoadOptions(), on_done
        self._lock = threading.RLock()
        self._links: dict[str, str] = {}  # with their secrets, which are neither shown nor stored
        self._all: dict[str, Download] = {}
        for name, (done, total) in store.preference("downloads", {}).items():
            self._add(name, "cancelled", done, total)

    def all(self) -> list[Download]:
        return list(self._all.values())

    def start(self, text: str, note: str = "") -> str:
        """Start or resume a download, and return its name. `text` is a Hub id, or a link to the Hub or a checkpoint."""
        if not (source := with_scheme(hub_name(text))):
            raise InputError("Give a Hub id such as HuggingFaceTB/SmolLM2-360M-Instruct, or a link.")
        name = public_name(source)
        if is_url(name) and suffix_of(name) not in CHECKPOINTS:
            raise InputError(
                "A link must lead to the Hugging Face Hub, or to a .gguf or .pth file. "
                "For a server, choose “Connect to a server”."
            )
        with self._lock:
            earlier = self._all.get(name) or self._add(name, "cancelled")
            is_here = earlier.state == "done" and is_url(name) and (self._model_dir / earlier.model).exists()
            if earlier.state != "running" and not is_here:
                source = self._links[name] = self._links.get(name, name) if source == name else source
                download = self._add(name, "running", earlier.done, earlier.total)
                download.note = note or earlier.note
                threading.Thread(target=self._run, args=(download, source), name="download", daemon=True).start()
            self._save()
        return name

    def cancel(self, name: str) -> None:
        with self._lock:
            if (download := self._all.get(name)) and download.state == "running":
                download.state = "cancelled"
                self._save()

    def add_cancelled(self, progress: Progress) -> None:
        """List a download that a load began, so that it can be resumed or discarded."""
        with self._lock:
            if progress.source and progress.source not in self._all:
                self._add(progress.source, "cancelled", progress.done, progress.total)
                self._save()

    def discard(self, name: str) -> None:
        """Take a download off the list, and delete what is unfinished of it."""
        with self._lock:
            self.cancel(name)
            if download := self._all.pop(name, None):
                if download.state != "done":
                    self._staging(name).discard()
                self._save()

    def forget(self, model: str) -> None:
        """Take a model that has been deleted off the list."""
        for download in self.all():
            if (download.model, download.state) == (model, "done"):
                self.discard(download.name)

    def drop_superseded(self, here: Container[str]) -> None:
        """Discard stopped downloads whose model a load or another program has fetched since."""
        with self._lock:
            for download in self.all():
                if download.name in here and download.state in ("cancelled", "failed"):
                    self.discard(download.name)

    def _add(self, name: str, state: Literal["running", "cancelled"], done: int = 0, total: int = 0) -> Download:
        model = link_target(name, self._model_dir).name if is_url(name) else name
        download = self._all[name] = Download(name=name, model=model, state=state, done=done, total=total)
        return download

    def _run(self, download: Download, source: str) -> None:
        failure: Exception | None = None
        try:
            self._fetch(download, source, _recording(download))
        except Exception as error:
            failure = error
        with self._lock:
            if not failure:
                download.state = "done"
            elif isinstance(failure, NoModelError) and failure.chosen and download.state == "running":
                self.start(failure.chosen, failure.reason)
                self.discard(download.name)
            elif download.name not in self._all:  # discarded, and Windows could not delete the file while it was open
                self._staging(download.name).discard()
            elif download.state == "running":
                download.choices = failure.checkpoints if isinstance(failure, NoModelError) else {}
                download.done = min(download.done, self._staging(download.name).size)
                download.error, download.state = f"Cannot download {download.name}: {describe(failure)}", "failed"
                logger.error("%s", download.error)
            self._save()
        if not failure:
            self._on_done(download.model)

    def _fetch(self, download: Download, source: str, report: Report) -> None:
        check = partial(preflight, self._options)
        if is_url(source):
            tracker = ProgressTracker(download.name, report)
            fetch_link(source, self._model_dir / download.model, self._staging(download.name), tracker, check)
        else:  # only here, as a link elsewhere gives no leave to call the Hub
            path = fetch_exactly(source, report, self._options.trust_remote_code, check)
            choice = DraftChoice(path, replace(self._options, model_dir=self._model_dir), after_switch=True)
            if download.total and (draft := choice.to_download()):
                self.start(draft, f"The draft model for {download.name}: the same text, usually sooner.")

    def _staging(self, name: str) -> Staging:
        return link_staging(name, self._model_dir) if is_url(name) else hub_staging(name)

    def _save(self) -> None:
        stopped = (download for download in self.all() if download.state != "done")
        kept = (download for download in stopped if download.state != "failed" or self._staging(download.name).size)
        with suppress(StorageError):
            self._store.prefer("downloads", {download.name: (download.done, download.total) for download in kept})


def _recording(download: Download) -> Report:
    """Return a Report that writes progress into the download, and raises once it is cancelled."""
    last_sample: tuple[float, int | None] = time.monotonic(), None

    def report(progress: Progress) -> None:
        nonlocal last_sample
        if download.state != "running":
            raise _CancelledError
        download.retry_in = progress.retry_in
        if progress.total:
            download.done, download.total = progress.done, progress.total
        if (seconds := time.monotonic() - last_sample[0]) > 1:
            download.speed = 0 if last_sample[1] is None else max(download.done - last_sample[1], 0) / seconds
            last_sample = time.monotonic(), download.done

    return report
