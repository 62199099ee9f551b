"""A folder's safetensors, read one tensor at a time."""

from collections import Counter
from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import Final

import torch
from safetensors import safe_open

from modules.errors import ModelError
from modules.weights.checkpoints.adapters import Adapter
from modules.weights.checkpoints.local import weight_files
from modules.weights.lora import Merger

_FLOAT_TYPES: Final = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
EMBEDDING: Final = "model.embed_tokens.weight"
HEAD: Final = "lm_head.weight"


class Weights:
    """A checkpoint's tensors, by name."""

    def __init__(self, folder: Path, adapters: Sequence[Adapter] = ()) -> None:
        self.adapters = adapters
        # Not mapped: a mapped file's pages would stay in memory beside the packed copy.
        paths = [path for path in weight_files(folder) if path.suffix == ".safetensors"]
        files = [safe_open(path, "pt", backend="pread") for path in paths]
        self._files = {name: file for file in files for name in list(file.keys())}
        parts = {name: file.get_slice(name) for name, file in self._files.items()}
        self.shapes = {name: tuple(part.get_shape()) for name, part in parts.items()}
        self.types = {name: _FLOAT_TYPES.get(part.get_dtype()) for name, part in parts.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._files

    @property
    def count(self) -> int:
        return sum(map(prod, self.shapes.values()))

    @property
    def dtype(self) -> torch.dtype | None:
        """The type of most of the weights. The config's `dtype` is sometimes wrong."""
        sizes: Counter[torch.dtype | None] = Counter()
        for name, dtype in self.types.items():
            sizes[dtype] += prod(self.shapes[name])
        return max(sizes, key=sizes.__getitem__, default=None)

    def read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        if name not in self:
            raise ModelError(f"it lacks weights that its config calls for, such as {name}.")
        if self.shapes[name] != shape:
            raise ModelError(f"{name} has the shape {self.shapes[name]}, and its config calls for {shape}.")
        tensor: torch.Tensor = self._files[name].get_tensor(name)
        return tensor


class AdaptedWeights(Weights):
    """A checkpoint's tensors with their LoRA adapters added, for a tuned forward."""

    def __init__(self, stored: Weights, tied: bool) -> None:
        vars(self).update(vars(stored))
        self._stored, self._lora = stored, Merger(stored.adapters)
        # An adapter changes the embedding and the head separately, even where they are stored as one.
        self._unties = tied and HEAD not in stored and (HEAD in self._lora or EMBEDDING in self._lora)
        self._lora.require_fit(stored.shapes | ({HEAD: stored.shapes[EMBEDDING]} if self._unties else {}))

    def __contains__(self, name: str) -> bool:
        return name in self._stored or (name == HEAD and self._unties)

    def read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        stored = self._stored.read(EMBEDDING if name == HEAD and self._unties else name, shape)
        return self._lora.merged(name, stored)


def type_name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")
