"""A checksummed disk cache for kernels. Numba's own runs damaged code, and fails on an empty or read-only file."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

from modules.kernels.checksums import verified, with_checksum


class KernelCache(FunctionCache):  # type: ignore[misc]
    """One kernel's cache. Raises RuntimeError if Numba finds no folder that it can write to."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _Files(Path(self.cache_path), self._impl.filename_base)

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, result)


class _Files:
    """A file for each signature and processor. Without an index, processes that compile at once cannot mix them up."""

    def __init__(self, folder: Path, stem: str) -> None:
        self._folder, self._stem = folder, stem

    def load(self, key: object) -> Any:
        with suppress(OSError, ValueError):
            stored_key, code = pickle.loads(verified(self._path(key).read_bytes()))
            if stored_key == key:
                return code
        return None

    def save(self, key: object, code: Any) -> None:
        self._path(key).write_bytes(with_checksum(dumps((key, code))))

    def _path(self, key: object) -> Path:
        digest = sha256(repr((numba.__version__, key)).encode()).hexdigest()[:16]
        return self._folder / f"{self._stem}.{digest}.nbc"
