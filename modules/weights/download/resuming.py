"""Download one large file so that it can be interrupted at any byte, and resumed from there."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, Final

from modules.errors import ModelError
from modules.weights.checkpoints.signatures import SIGNATURE_BYTES, require_signature
from modules.weights.download.progress import ProgressTracker
from modules.weights.download.retrying import retrying

UNFINISHED: Final = ".unfinished"
_TIMEOUT_SECONDS: Final = 30


@dataclass(frozen=True)
class RemoteFile:
    """A file to download."""

    url: str
    name: str
    """The file's own name, whose suffix says how it must begin."""
    headers: Mapping[str, str] = field(default_factory=dict)
    sha256: str | None = None


def download(source: RemoteFile, path: Path, tracker: ProgressTracker, advance: Callable[[int, int], None]) -> None:
    """Download or resume a file, which the Hub's client cannot do.

    `advance` gets the bytes that are here and their total, and may raise to stop.
    """
    from httpx2 import TransportError

    if path.exists():
        return
    partial = path.with_name(path.name + UNFINISHED)
    partial.touch()
    while True:
        before = partial.stat().st_size
        try:
            if retrying(lambda: _append(source, partial, advance), tracker):
                break
            partial.write_bytes(b"")
        except TransportError:
            if partial.stat().st_size <= before:  # reconnect only while there is progress
                raise
    if source.sha256 and _digest(partial) != source.sha256:
        partial.unlink()
        raise ModelError("a file arrived damaged, and was thrown away. Try again.")
    partial.replace(path)


def _append(source: RemoteFile, partial: Path, advance: Callable[[int, int], None]) -> bool:
    """Fetch the rest of the file. False if the server's answer does not continue the bytes that are here."""
    from huggingface_hub import get_session, hf_raise_for_status

    # Without a digest, only the first answer's validator can show that the file is still the same.
    record = partial.with_suffix(".validator")
    validator = record.read_bytes() if record.exists() else b""
    # Asking for the last byte again keeps the range valid when the file is already whole.
    start = max(partial.stat().st_size - 1, 0) if validator or source.sha256 else 0
    asked: dict[str, Any] = {**source.headers, "Accept-Encoding": "identity"}
    if start:
        asked |= {"Range": f"bytes={start}-"} | ({"If-Range": validator} if validator else {})
    session = get_session()
    with session.stream("GET", source.url, headers=asked, follow_redirects=True, timeout=_TIMEOUT_SECONDS) as response:
        is_resumed = bool(start) and response.status_code in (206, 416)
        if is_resumed and not _continues(response.headers, start, validator):
            return False
        hf_raise_for_status(response)
        chunks = response.iter_bytes() if is_resumed else _checked(source.name, response.iter_bytes())
        with partial.open("r+b") as file:
            file.truncate(file.seek(start if is_resumed else 0))
            if not (is_resumed or source.sha256):
                record.write_bytes(_validator(response.headers))
            total = file.tell() + int(response.headers.get("Content-Length", 0))
            advance(file.tell(), total)
            for chunk in chunks:
                file.write(chunk)
                advance(file.tell(), max(total, file.tell()))
    return True


def _continues(headers: Mapping[str, str], start: int, validator: bytes) -> bool:
    """Whether an answer continues the same file at `start`. Some servers and CDNs ignore `If-Range`."""
    is_same = not validator or _validator(headers) in (validator, b"")
    return is_same and headers.get("Content-Range", "").startswith(f"bytes {start}-")


def _validator(headers: Mapping[str, str]) -> bytes:
    """Return the value for `If-Range`: a strong ETag, or else the date."""
    etag = headers.get("ETag", "")
    return (etag if etag and not etag.startswith("W/") else headers.get("Last-Modified", "")).encode()


def _checked(name: str, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Check the file's beginning at once, so that a sign-in page never replaces the bytes that are here."""
    head = b""
    while len(head) < SIGNATURE_BYTES and (chunk := next(chunks, b"")):
        head += chunk
    require_signature(name, head)
    return chain([head], chunks)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
