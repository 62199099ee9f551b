"""The interface of a checkpoint, which hides its file format from the architectures."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from typing import Any, Final

import numpy as np
import torch
from numpy.typing import NDArray

from modules.errors import ModelError
from modules.kernels.formats.blocks import Part, dense, take_rows

EMBEDDING: Final = "model.embed_tokens.weight"
HEAD: Final = "lm_head.weight"
LAYER_EMBEDDINGS: Final = "model.embed_tokens_per_layer.weight"

Shape = tuple[int, ...]
Rename = Callable[[str], str | None]
"""Gives a stored tensor's canonical name, or None if it is not wanted."""
RowReader = Callable[[NDArray[np.int64]], Part]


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
        self._require(name, shape)
        return self._read(name)

    def read_dense(self, name: str, shape: Shape | None = None) -> torch.Tensor:
        return dense(self.read(name, shape))

    def row_reader(self, name: str, shape: Shape) -> RowReader:
        """Return a function that gives some rows of a table, which stays in its file where that is possible."""
        self._require(name, shape)
        return self._row_reader(name)

    def _require(self, name: str, shape: Shape | None) -> None:
        if name not in self:
            raise ModelError(f"it lacks weights that its config calls for, such as {name}.")
        if shape is not None and self.shapes[name] != shape:
            raise ModelError(f"{name} has the shape {self.shapes[name]}, and its config calls for {shape}.")

    @abstractmethod
    def _read(self, name: str) -> Part: ...

    def _row_reader(self, name: str) -> RowReader:
        return partial(take_rows, self._read(name))


def type_name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")
