"""The interface of a checkpoint, which hides its file format from the architectures."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from math import prod
from typing import Any, Final

import torch

from modules.errors import ModelError
from modules.kernels.formats.blocks import Part, dense

EMBEDDING: Final = "model.embed_tokens.weight"
HEAD: Final = "lm_head.weight"

Shape = tuple[int, ...]


class Checkpoint(ABC):
    """A model's config, and its tensors by canonical name, each read when it is asked for.

    A transformer's names and config fields are transformers', and RWKV's names are those of its `.pth` files.
    """

    config: Any
    shapes: Mapping[str, Shape]
    dtype: torch.dtype | None
    """The type of most of the weights, or None if that is not a float."""

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    @property
    def count(self) -> int:
        """The number of weights."""
        return sum(map(prod, self.shapes.values()))

    def read(self, name: str, shape: Shape | None = None) -> Part:
        """Return a tensor as it is stored, dense or quantised. Raises if it is missing or has another shape."""
        if name not in self:
            raise ModelError(f"it lacks weights that its config calls for, such as {name}.")
        if shape is not None and self.shapes[name] != shape:
            raise ModelError(f"{name} has the shape {self.shapes[name]}, and its config calls for {shape}.")
        return self._read(name)

    def read_dense(self, name: str, shape: Shape | None = None) -> torch.Tensor:
        return dense(self.read(name, shape))

    @abstractmethod
    def _read(self, name: str) -> Part: ...


def type_name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")
