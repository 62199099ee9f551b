"""A folder's safetensors as a checkpoint."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, Final

import torch
from safetensors import safe_open

from modules.kernels.formats.blocks import take_rows
from modules.weights.checkpoint import Checkpoint, Rename, RowReader
from modules.weights.checkpoints.adapters import Adapter
from modules.weights.checkpoints.local import weight_files

_FLOAT_TYPES: Final = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_MXFP4_PARTS: Final = ("_proj_blocks", "_proj_scales")


class Weights(Checkpoint):
    """The tensors of a transformers model's folder. Its `adapters` are not yet added to them."""

    def __init__(self, folder: Path, config: Any, adapters: Sequence[Adapter] = (), rename: Rename = str) -> None:
        self.config, self.adapters = config, adapters
        # Not mapped: a mapped file's pages would stay in memory beside the packed copy.
        paths = [path for path in weight_files(folder) if path.suffix == ".safetensors"]
        files = [safe_open(path, "pt", backend="pread") for path in paths]
        places = {name: (path, file) for path, file in zip(paths, files, strict=True) for name in list(file.keys())}
        self._places = {own: (name, *place) for name, place in places.items() if (own := rename(name))}
        parts = {name: file.get_slice(stored) for name, (stored, _, file) in self._places.items()}
        self.shapes = {name: tuple(part.get_shape()) for name, part in parts.items()}
        self.types = {name: _FLOAT_TYPES.get(part.get_dtype()) for name, part in parts.items()}
        counts: Counter[torch.dtype | None] = Counter()
        for name, dtype in self.types.items():
            counts[dtype] += 0 if name.endswith(_MXFP4_PARTS) else prod(self.shapes[name])
        self.dtype = max(counts, key=counts.__getitem__, default=None)  # the config's is sometimes wrong

    @property
    def count(self) -> int:
        return super().count + sum(prod(shape) for name, shape in self.shapes.items() if name.endswith(_MXFP4_PARTS[0]))

    def _read(self, name: str) -> torch.Tensor:
        stored, _, file = self._places[name]
        tensor: torch.Tensor = file.get_tensor(stored)
        return tensor

    def _row_reader(self, name: str) -> RowReader:
        stored, path, _ = self._places[name]
        return partial(take_rows, safe_open(path, "pt").get_tensor(stored))
