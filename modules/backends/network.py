"""What the tuned forwards have in common."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

from torch.utils._pytree import tree_map

from modules.kernels.ops import Ops


class Network(ABC):
    name: str
    ops: Ops
    _layers: list[Any]
    _head: Any

    @abstractmethod
    def forward(self, tokens: Sequence[int], places: Sequence[Any], wanted: list[int], pool: Any) -> Any:
        """The logits of the `wanted` rows of a batch. `places` says where in the pool each of its sequences is."""

    def rough(self) -> Self:
        """The same with 4-bit weights, to guess what this one will write."""
        twin = copy.copy(self)
        twin._layers, twin._head = tree_map(self.ops.rough, (self._layers, self._head))
        return twin
