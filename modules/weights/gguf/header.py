"""Read and check the header of one GGUF file. The `gguf` package's reader takes seconds on a large vocabulary."""

import re
import reprlib
import struct
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any, BinaryIO, Final, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUF_MAGIC, GGMLQuantizationType, GGUFValueType

from modules.errors import ModelError

# Far above any model's, and low enough that a hostile header is refused within a second or two.
_LARGEST_HEADER: Final = 256 << 20
_MOST_ENTRIES: Final = 1 << 16
_MOST_STRINGS: Final = 1 << 22
_MOST_DIMENSIONS: Final = 4

_VERSIONS: Final = (2, 3)
_NUMBERS: Final[Mapping[int, str]] = {
    GGUFValueType.UINT8: "<B",
    GGUFValueType.INT8: "<b",
    GGUFValueType.UINT16: "<H",
    GGUFValueType.INT16: "<h",
    GGUFValueType.UINT32: "<I",
    GGUFValueType.INT32: "<i",
    GGUFValueType.UINT64: "<Q",
    GGUFValueType.INT64: "<q",
    GGUFValueType.FLOAT32: "<f",
    GGUFValueType.FLOAT64: "<d",
    GGUFValueType.BOOL: "<?",
}


class TensorInfo(NamedTuple):
    """A tensor's shape and type, and where its bytes are."""

    shape: tuple[int, ...]
    """In torch's order, so a matrix is [rows, columns]."""
    type: GGMLQuantizationType | None
    """None if the `gguf` package does not know it. A newer llama.cpp may."""
    path: Path
    offset: int
    size: int
    """In bytes. For an unknown type, the least that it could be."""


class _Array(NamedTuple):
    """Where an array of the metadata is."""

    kind: int
    length: int
    offset: int


class Metadata(Mapping[str, Any]):
    """A file's metadata. An array is read each time that it is asked for, as a list of strings or a NumPy array."""

    def __init__(self, path: Path, values: Mapping[str, object]) -> None:
        self._path, self._values = path, values

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        if not isinstance(value, _Array):
            return value
        with self._path.open("rb") as file:
            return _Parser(self._path, file, value.offset).array(value.kind, value.length)

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def single(self, key: str, default: object = None) -> Any:
        """Return a value that should not be an array. If it is one, return `...`, which passes no check of a type."""
        value = self._values.get(key, default)
        return ... if isinstance(value, _Array) else value

    def length(self, key: str) -> int:
        """Return the length of an array without reading it, or 0 if there is none."""
        value = self._values.get(key)
        return value.length if isinstance(value, _Array) else 0


class Header(NamedTuple):
    metadata: Metadata
    tensors: Mapping[str, TensorInfo]


def read_header(path: Path) -> Header:
    """Return a file's header, or raise a ModelError that says what is wrong with it."""
    stat = path.stat()
    return _read_header(path.absolute(), (stat.st_ino, stat.st_size, stat.st_mtime_ns))


def damaged(path: Path, fault: str) -> ModelError:
    return ModelError(f"{file_label(path)} is damaged or incomplete: {fault}. Download it again.")


def file_label(path: Path) -> str:
    """Return a file's name for a message. One of Ollama's is a digest, and is shortened as Ollama shows it."""
    digest = re.fullmatch("sha256-([0-9a-f]{12})[0-9a-f]{52}", path.name)
    return f"Ollama's file {digest[1]}" if digest else path.name


def shown(value: object) -> str:
    """Return a name or a value from a file as one short line, for a message."""
    is_plain = isinstance(value, str) and value.isprintable() and 0 < len(value) <= 80
    return str(value) if is_plain else reprlib.repr(value)


@lru_cache(maxsize=128)  # the listing, the choice of runner and the load each ask
def _read_header(path: Path, _version: object) -> Header:
    with path.open("rb") as file:
        return _Parser(path, file).header()


class _Parser:
    """Reads a header's fields in order. Every length is checked before anything of that length is allocated."""

    def __init__(self, path: Path, file: BinaryIO, offset: int = 0) -> None:
        self._path, self._file, self._file_size = path, file, file.seek(0, 2)
        self._offset, self._end = file.seek(offset), min(self._file_size, _LARGEST_HEADER)
        self._strings_left = _MOST_STRINGS

    def header(self) -> Header:
        self._check_version()
        tensor_count, key_count = self._number("<Q"), self._number("<Q")
        if max(tensor_count, key_count) > _MOST_ENTRIES:
            raise damaged(self._path, f"it claims {tensor_count:,} tensors and {key_count:,} metadata keys")
        metadata = Metadata(self._path, self._unique([(self._text(), self._value()) for _ in range(key_count)]))
        tensors = self._unique([self._tensor() for _ in range(tensor_count)])
        return Header(metadata, self._placed(tensors, metadata.single("general.alignment", GGUF_DEFAULT_ALIGNMENT)))

    def array(self, kind: int, length: int) -> Any:
        if kind == GGUFValueType.STRING:  # a token need not be whole characters, and its bytes must survive
            return [each.decode(errors="surrogateescape") for each in self._strings(length)]
        return np.frombuffer(self._bytes(length * struct.calcsize(self._layout(kind))), self._layout(kind))

    def _check_version(self) -> None:
        if self._number("<I") != GGUF_MAGIC:
            raise damaged(self._path, "it does not begin as a GGUF file does")
        version = self._bytes(4)
        if int.from_bytes(version, "big") in _VERSIONS:
            raise ModelError(f"{self._path.name} is a big-endian GGUF file. Download the little-endian one.")
        if (number := int.from_bytes(version, "little")) not in _VERSIONS:
            raise ModelError(f"{self._path.name} has GGUF version {number}, and only 2 and 3 can be read.")

    def _value(self) -> object:
        kind = self._number("<I")
        if kind == GGUFValueType.STRING:
            return self._text()
        if kind != GGUFValueType.ARRAY:
            return self._number(self._layout(kind))
        array = _Array(kind=self._number("<I"), length=self._number("<Q"), offset=self._offset)
        if array.kind == GGUFValueType.STRING:
            self._strings(array.length)
        else:
            self._bytes(array.length * struct.calcsize(self._layout(array.kind)))
        return array

    def _tensor(self) -> tuple[str, TensorInfo]:
        name, dimensions = self._text(), self._number("<I")
        if dimensions > _MOST_DIMENSIONS:
            raise damaged(self._path, f"the tensor {shown(name)} has {dimensions:,} dimensions")
        shape = tuple(reversed([self._number("<Q") for _ in range(dimensions)]))
        number, offset = self._number("<I"), self._number("<Q")
        if number not in GGML_QUANT_SIZES:
            return name, TensorInfo(shape, None, self._path, offset, prod(shape) // 8)
        columns, size = GGML_QUANT_SIZES[number]
        if prod(shape[-1:]) % columns:
            raise damaged(self._path, f"the rows of {shown(name)} are not whole blocks")
        return name, TensorInfo(shape, GGMLQuantizationType(number), self._path, offset, prod(shape) // columns * size)

    def _placed(self, tensors: Mapping[str, TensorInfo], alignment: object) -> dict[str, TensorInfo]:
        """Count the tensors' offsets from the file's start, and check that each has bytes of its own."""
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise damaged(self._path, f"its alignment is {shown(alignment)}")
        start = self._offset + -self._offset % alignment
        placed = {name: tensor._replace(offset=start + tensor.offset) for name, tensor in tensors.items()}
        spans = sorted((tensor.offset, tensor.offset + tensor.size, name) for name, tensor in placed.items())
        for offset, end, name in spans:
            if end > self._file_size:
                raise damaged(self._path, f"the file ends before the tensor {shown(name)} does")
            if offset % alignment:
                raise damaged(self._path, f"the tensor {shown(name)} is not aligned")
        for (_, end, name), (offset, _, following) in pairwise(spans):
            if end > offset:
                raise damaged(self._path, f"the tensors {shown(name)} and {shown(following)} overlap")
        return placed

    def _unique(self, entries: list[tuple[str, Any]]) -> dict[str, Any]:
        named: dict[str, Any] = {}
        for name, value in entries:
            if name in named:
                raise damaged(self._path, f"it has {shown(name)} twice")
            named[name] = value
        return named

    def _layout(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise damaged(self._path, f"its metadata has a value of the unknown type {kind}")
        return _NUMBERS[kind]

    def _strings(self, count: int) -> list[bytes]:
        self._strings_left -= count
        if self._strings_left < 0:
            raise damaged(self._path, f"its metadata claims a list of {count:,} strings")
        read = self._bytes
        return [read(int.from_bytes(read(8), "little")) for _ in range(count)]

    def _text(self) -> str:
        return self._strings(1)[0].decode(errors="replace")

    def _number(self, layout: str) -> Any:
        return struct.unpack(layout, self._bytes(struct.calcsize(layout)))[0]

    def _bytes(self, count: int) -> bytes:
        self._offset += count
        if self._offset > self._end:
            is_cut = self._offset > self._file_size
            raise damaged(self._path, "the file ends before its header does" if is_cut else "its header is too large")
        return self._file.read(count)
