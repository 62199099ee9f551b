"""Checksums for caches on disk, where damage would silently change the text. XXH3 runs at the speed of memory."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_digest

_DIGEST_BYTES: Final = 8


def with_checksum(data: bytes) -> bytes:
    return data + xxh3_64_digest(data)


def verified(stored: bytes) -> bytes:
    """Return the data that `with_checksum` was given. Raises ValueError if it has changed."""
    data = stored[:-_DIGEST_BYTES]
    _require_equal(xxh3_64_digest(data), stored[-_DIGEST_BYTES:])
    return data


def save_arrays(path: Path, arrays: Sequence[NDArray[Any]]) -> None:
    with path.open("wb") as file:
        for array in arrays:
            np.save(file, array)
        file.write(_digest(arrays))


def load_arrays(path: Path, count: int) -> list[NDArray[Any]]:
    """Load the arrays that `save_arrays` wrote. Raises if they have changed."""
    with path.open("rb") as file:
        arrays = [np.load(file) for _ in range(count)]
        _require_equal(_digest(arrays), file.read())
    return arrays


def _digest(arrays: Sequence[NDArray[Any]]) -> bytes:
    digest = xxh3_64(repr([(array.dtype.str, array.shape) for array in arrays]).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.digest()


def _require_equal(computed: bytes, stored: bytes) -> None:
    if computed != stored:
        raise ValueError("its checksum does not match")
