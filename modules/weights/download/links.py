"""Download a checkpoint from a plain link into the model folder."""

from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Final
from urllib.parse import unquote, urlsplit

from modules.errors import ModelError
from modules.storage.content import file_name
from modules.weights.checkpoints.sizes import Preflight
from modules.weights.download.progress import ProgressTracker
from modules.weights.download.resuming import RemoteFile, download
from modules.weights.download.retrying import refusal
from modules.weights.download.staging import Staging

_FOLDER: Final = ".downloads"


def link_target(url: str, model_dir: Path) -> Path:
    given = PurePosixPath(unquote(urlsplit(url).path))
    return model_dir / f"{file_name(given.stem)}{given.suffix}"


def link_staging(link: str, model_dir: Path) -> Staging:
    return Staging.of(link, model_dir / _FOLDER, model_dir / _FOLDER)


def is_from_link(path: Path) -> bool:
    """Whether a file was downloaded here, and has not been replaced by one of the user's own."""
    with suppress(OSError, ValueError):
        return _record(path).read_text() == _stamp(path)
    return False


def delete_from_link(path: Path) -> None:
    if is_from_link(path):
        path.unlink()
        _record(path).unlink()


def fetch_link(url: str, target: Path, staging: Staging, tracker: ProgressTracker, preflight: Preflight) -> None:
    from huggingface_hub.errors import HfHubHTTPError

    is_checked = False

    def advance(done: int, total: int) -> None:
        nonlocal is_checked
        tracker.advance(done, total)
        staging.require_disk(total - done)
        if not is_checked:
            preflight(target, total)
            is_checked = True

    with staging.held(tracker):
        _require_free(target)
        try:
            download(RemoteFile(url=url, name=target.name), staging.folder / target.name, tracker, advance)
        except HfHubHTTPError as error:
            raise ModelError(f"the server {refusal(error.response.status_code)}") from error
        _require_free(target)  # a rename would replace what has been put there since
        _record(target).write_text(_stamp(staging.folder / target.name))
        (staging.folder / target.name).rename(target)


def _record(path: Path) -> Path:
    return path.parent / _FOLDER / f"{path.name}.downloaded"


def _stamp(path: Path) -> str:
    return f"{path.stat().st_size} {path.stat().st_mtime_ns}"


def _require_free(target: Path) -> None:
    if target.exists():
        raise ModelError(f"there is already a {target.name} in {target.parent}.")
