"""A folder's safetensors as a checkpoint."""

from collections import Counter
from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import Any, Final

import torch
from safetensors import safe_open

from modules.weights.checkpoint import Checkpoint
from modules.weights.checkpoints.adapters import Adapter
from modules.weights.checkpoints.local import weight_files

_FLOAT_TYPES: Final = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class Weights(Checkpoint):
    """The tensors of a transformers model's folder. Its `adapters` are not yet added to them."""

    def __init__(self, folder: Path, config: Any, adapters: Sequence[Adapter] = ()) -> None:
        self.config, self.adapters = config, adapters
        # Not mapped: a mapped file's pages would stay in memory beside the packed copy.
        paths = [path for path in weight_files(folder) if path.suffix == ".safetensors"]
        files = [safe_open(path, "pt", backend="pread") for path in paths]
        self._files = {name: file for file in files for name in list(file.keys())}
        parts = {name: file.get_slice(name) for name, file in self._files.items()}
        self.shapes = {name: tuple(part.get_shape()) for name, part in parts.items()}
        self.types = {name: _FLOAT_TYPES.get(part.get_dtype()) for name, part in parts.items()}
        counts: Counter[torch.dtype | None] = Counter()
        for name, dtype in self.types.items():
            counts[dtype] += prod(self.shapes[name])
        self.dtype = max(counts, key=counts.__getitem__, default=None)  # the config's is sometimes wrong

    def _read(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = self._files[name].get_tensor(name)
        return tensor
