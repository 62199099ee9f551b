"""From a checkpoint's tensors to matrices, one at a time. Quantised ones are kept on disk for the next start."""

import logging
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Final, Generic, cast
from uuid import uuid4

from platformdirs import user_cache_path

from modules.core.load_options import LoadOptions
from modules.errors import ModelError
from modules.kernels.cpu.mapped import map_matrix, save_for_mapping
from modules.kernels.cpu.matmul import PanelMatrix, stack
from modules.kernels.formats.blocks import Part, dense
from modules.kernels.formats.int8 import INT8
from modules.kernels.formats.registry import QUANTISED_FORMATS
from modules.kernels.ops import Matmul, Matrix, Ops, SavableMatrix
from modules.kernels.plans import Array

logger = logging.getLogger(__name__)

EMBEDDING_BITS: Final = 8  # the fewest for an embedding or an LM head, which lose the most from quantising
MAPPED: Final = ", with its experts read from the disk"


class Packer(Generic[Array]):
    """Makes a model's matrices in the format that `--weights` names."""

    def __init__(
        self,
        ops: Ops[Array],
        weights: str,
        files: Sequence[Path],
        adapters: Sequence[Path] = (),
        maps_experts: bool = False,
    ) -> None:
        self.ops, self._maps_experts = ops, maps_experts
        self.format = None if weights == "exact" else QUANTISED_FORMATS[weights]
        # Adapted weights get their own folder, so that the plain ones are still there when the adapters are removed.
        name = f"{_digest(files[0].absolute())}-{weights}{'-lora' if adapters else ''}"
        home = user_cache_path("tokenloom", appauthor=False) / "weights" / name
        self._folder = home / _digest((ops.saved_layout, fingerprint([*files, *adapters])))
        self._saves = True
        if maps_experts:
            logger.warning(
                "The model is larger than the free memory. Its experts are copied to %s, and read from there.", home
            )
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

    def experts(self, name: str, read: Callable[[], Sequence[Part]]) -> Matmul[Array]:
        """Return one projection of a layer's experts. A mapped one is read from the disk as tokens choose them."""
        if not self._maps_experts:
            return self.matrix(name, read)
        path = self._folder / f"{name}.mapped"
        with suppress(Exception):  # missing or damaged
            return cast(Matmul[Array], map_matrix(path))
        matrix = PanelMatrix.of(list(map(dense, read()))).quantised(self.format) if self.format else stack(read())
        try:
            _replace(path, partial(save_for_mapping, cast(PanelMatrix, matrix)))
        except OSError as error:
            shutil.rmtree(path.parent, ignore_errors=True)
            raise ModelError(
                f"it is larger than the memory, and its experts cannot be kept in {path.parent}: {error.strerror}."
            ) from error
        return cast(Matmul[Array], map_matrix(path))

    def _save(self, matrix: SavableMatrix[Array], path: Path) -> None:
        try:
            _replace(path, matrix.save)
        except OSError as error:
            logger.warning("The quantised weights cannot be kept in %s for the next start: %s.", path.parent, error)
            shutil.rmtree(path.parent, ignore_errors=True)  # a full disk gets its space back
            self._saves = False


def _replace(path: Path, write: Callable[[Path], None]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write(unfinished := path.with_name(uuid4().hex))
    unfinished.replace(path)


def as_quantised(options: LoadOptions, name: str, warns: bool = True) -> LoadOptions:
    """Return the options for weights that come quantised."""
    if options.weights != "exact" and warns:
        logger.warning("%s is quantised already, so --weights %s is not used.", name, options.weights)
    return replace(options, weights="exact", cache_type=options.cache_type or "float16")


def fingerprint(files: Sequence[Path]) -> str:
    """Return a digest of the files' paths, sizes and times."""
    return _digest([(file.resolve(), file.stat().st_size, file.stat().st_mtime_ns) for file in files])


def _digest(value: object) -> str:
    return sha256(repr(value).encode()).hexdigest()[:16]
