"""Text chunks of a PNG, wherever they stand. Pillow misses those after the pixels, and would encode a picture anew."""

import struct
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Final

SIGNATURE: Final = b"\x89PNG\r\n\x1a\n"


def read_texts(png: bytes) -> dict[str, bytes]:
    """Return a PNG's text chunks by keyword, in lower case."""
    return {_keyword(body): body.partition(b"\0")[2] for kind, body in _chunks(png) if kind == b"tEXt"}


def with_texts_of(png: bytes, other: bytes, prefix: str) -> bytes:
    """Return the PNG with the texts whose keywords have this prefix taken from the other, in place of its own."""

    def is_wanted(kind: bytes, body: bytes) -> bool:
        return kind == b"tEXt" and _keyword(body).startswith(prefix)

    header, *rest = [chunk for chunk in _chunks(png) if not is_wanted(*chunk)]
    return _joined([header, *(chunk for chunk in _chunks(other) if is_wanted(*chunk)), *rest])


def with_texts(png: bytes, texts: Mapping[str, bytes], dropping: Collection[str]) -> bytes:
    """Add text chunks before the pixels, where every reader looks."""
    header, *rest = [(kind, body) for kind, body in _chunks(png) if kind != b"tEXt" or _keyword(body) not in dropping]
    added = [(b"tEXt", keyword.encode() + b"\0" + text) for keyword, text in texts.items()]
    return _joined([header, *added, *rest])


def _joined(chunks: Iterable[tuple[bytes, bytes]]) -> bytes:
    return SIGNATURE + b"".join(
        struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body)) for kind, body in chunks
    )


def _keyword(body: bytes) -> str:
    return body[:80].partition(b"\0")[0].decode("latin-1").lower()


def _chunks(png: bytes) -> Iterator[tuple[bytes, bytes]]:
    position, kind = len(SIGNATURE), b""
    while kind != b"IEND":
        length, kind = int.from_bytes(png[position : position + 4]), png[position + 4 : position + 8]
        if position + 12 + length > len(png) or not kind.isalpha():
            raise ValueError("the picture is damaged or cut short")
        yield kind, png[position + 8 : position + 8 + length]
        position += 12 + length
