"""What the tuned forwards have in common."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

from torch.utils._pytree import tree_map

from modules.kernels.ops import Batch, Ops


class Network(ABC):
    name: str
    vocabulary_size: int
    ops: Ops
    _layers: list[Any]
    _head: Any

    @abstractmethod
    def plan(self, places: Sequence[Any]) -> Any:
        """From where in the pool each sequence of a batch is."""

    @abstractmethod
    def forward(self, batch: Batch, pool: Any) -> Any:
        """The logits of the wanted rows."""

    def rough(self) -> Self:
        """The same with 4-bit weights, to guess what this one will write."""
        twin = copy.copy(self)
        twin._layers, twin._head = tree_map(self.ops.rough, self._layers), self.ops.rough_head(self._head)
        return twin
