"""From a checkpoint's tensors to matrices, one at a time. Quantised ones are kept on disk for the next start."""

import logging
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Final, Generic
from uuid import uuid4

from platformdirs import user_cache_path

from modules.kernels.formats.blocks import Part
from modules.kernels.formats.int8 import INT8
from modules.kernels.formats.registry import QUANTISED_FORMATS
from modules.kernels.ops import Matrix, Ops, SavableMatrix
from modules.kernels.plans import Array

logger = logging.getLogger(__name__)

EMBEDDING_BITS: Final = 8  # the fewest for an embedding or an LM head, which lose the most from quantising


class Packer(Generic[Array]):
    """Makes a model's matrices in the format that `--weights` names."""

    def __init__(self, ops: Ops[Array], weights: str, files: Sequence[Path], adapters: Sequence[Path] = ()) -> None:
        self.ops = ops
        self.format = None if weights == "exact" else QUANTISED_FORMATS[weights]
        # Adapted weights get their own folder, so that the plain ones are still there when the adapters are removed.
        name = f"{_digest(files[0].absolute())}-{weights}{'-lora' if adapters else ''}"
        home = user_cache_path("tokenloom", appauthor=False) / "weights" / name
        self._folder = home / _digest((ops.saved_layout, fingerprint([*files, *adapters])))
        self._saves = True
        for other in home.glob("*"):
            if other != self._folder:  # the checkpoint or the format has changed
                shutil.rmtree(other, ignore_errors=True)

    def matrix(self, name: str, read: Callable[[], Sequence[Part]], min_bits: int = 0) -> Matrix[Array]:
        """Return a matrix from the disk, or else from the tensors that `read` gives. Below `min_bits`, use int8."""
        if not self.format:
            return self.ops.matrix(read())
        path, format = self._folder / name, self.format if self.format.bits >= min_bits else INT8
        with suppress(Exception):  # missing or damaged: NumPy's reader raises all kinds
            return self.ops.restore(path, format)
        matrix = self.ops.quantise(read(), format)
        if self._saves:
            self._save(matrix, path)
        return matrix

    def _save(self, matrix: SavableMatrix[Array], path: Path) -> None:
        partial = path.with_name(uuid4().hex)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            matrix.save(partial)
            partial.replace(path)
        except OSError as error:
            logger.warning("The quantised weights cannot be kept in %s for the next start: %s.", path.parent, error)
            shutil.rmtree(path.parent, ignore_errors=True)  # a full disk gets its space back
            self._saves = False


def fingerprint(files: Sequence[Path]) -> str:
    """Return a digest of the files' paths, sizes and times."""
    return _digest([(file.resolve(), file.stat().st_size, file.stat().st_mtime_ns) for file in files])


def _digest(value: object) -> str:
    return sha256(repr(value).encode()).hexdigest()[:16]
