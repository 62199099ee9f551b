"""Download one large file so that it can be interrupted at any byte, and goes on from there."""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Final

from modules.errors import ModelError

UNFINISHED: Final = ".unfinished"
_TIMEOUT_SECONDS: Final = 30


def download(
    url: str, path: Path, advance: Callable[[int, int], None], headers: Mapping[str, str], sha256: str | None = None
) -> None:
    """`advance` gets the bytes that are here and their total, and may raise to stop. The Hub's client cannot resume."""
    from filelock import FileLock
    from httpx2 import TransportError

    partial = path.with_name(path.name + UNFINISHED)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(partial.with_name(f".{path.name}.lock")):
        if path.exists():  # whoever held the lock has fetched it
            return
        partial.touch()
        while True:
            before = partial.stat().st_size
            try:
                _append(url, partial, advance, headers)
                break
            except TransportError:
                if partial.stat().st_size <= before:  # a connection that brought something is worth another
                    raise
        if sha256 and _digest(partial) != sha256:
            partial.unlink()
            raise ModelError("a file arrived damaged, and was thrown away. Try again.")
        partial.replace(path)


def _append(url: str, partial: Path, advance: Callable[[int, int], None], headers: Mapping[str, str]) -> None:
    from huggingface_hub import get_session, hf_raise_for_status

    # Asking for the last byte again keeps the range valid when the file is already whole.
    start = max(partial.stat().st_size - 1, 0)
    asked: dict[str, Any] = {**headers, "Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    with get_session().stream("GET", url, headers=asked, follow_redirects=True, timeout=_TIMEOUT_SECONDS) as response:
        hf_raise_for_status(response)
        with partial.open("r+b") as file:
            file.truncate(file.seek(start if response.status_code == 206 else 0))
            total = file.tell() + int(response.headers.get("Content-Length", 0))
            advance(file.tell(), total)
            for chunk in response.iter_bytes():
                file.write(chunk)
                advance(file.tell(), total)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
