"""From a checkpoint's tensors to matrices, one at a time. Quantised ones are kept on disk for the next start."""

import logging
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, Final
from uuid import uuid4

import torch
from platformdirs import user_cache_path

from modules.kernels.ops import Ops

logger = logging.getLogger(__name__)

_BITS: Final = {"exact": None, "int8": 8, "int4": 4}


class Packer:
    def __init__(self, ops: Ops, weights: str, files: Sequence[Path], adapters: Sequence[Path] = ()) -> None:
        """Weights with `adapters` are kept apart, so that the plain ones are still there when those are removed."""
        self.ops, self.bits = ops, _BITS[weights]
        name = f"{_digest(files[0].absolute())}-{weights}{'-lora' if adapters else ''}"
        home = user_cache_path("tokenloom", appauthor=False) / "weights" / name
        self._folder = home / _digest((ops.quantised_format, fingerprint([*files, *adapters])))
        self._saves = True
        for other in home.glob("*"):
            if other != self._folder:  # the checkpoint or the format has changed
                shutil.rmtree(other, ignore_errors=True)

    def matrix(self, name: str, read: Callable[[], Sequence[torch.Tensor]], delicate: bool = False) -> Any:
        """A `delicate` one never gets fewer than 8 bits."""
        if not self.bits:
            return self.ops.matrix(read())
        path = self._folder / name
        with suppress(Exception):  # missing or damaged: NumPy's reader raises all kinds
            return self.ops.restore(path)
        matrix = self.ops.matrix(read(), 8 if delicate else self.bits)
        if self._saves:
            self._save(matrix, path)
        return matrix

    def _save(self, matrix: Any, path: Path) -> None:
        partial = path.with_name(uuid4().hex)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self.ops.save(matrix, partial)
            partial.replace(path)
        except OSError as error:
            logger.warning("The quantised weights cannot be kept in %s for the next start: %s.", path.parent, error)
            shutil.rmtree(path.parent, ignore_errors=True)  # a full disk gets its space back
            self._saves = False


def fingerprint(files: Sequence[Path]) -> str:
    return _digest([(file.resolve(), file.stat().st_size, file.stat().st_mtime_ns) for file in files])


def _digest(value: object) -> str:
    return sha256(repr(value).encode()).hexdigest()[:16]
