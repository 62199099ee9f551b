"""The base of the tuned forwards."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, Self

from torch.utils._pytree import tree_map

from modules.kernels.ops import Batch, Matmul, Ops
from modules.kernels.plans import Array


class Network(ABC, Generic[Array]):
    """A model's weights on a device, and its forward pass over the op set."""

    name: str
    vocabulary_size: int
    idle_weights: int = 0
    """How many weights a token does not use, because they belong to other experts."""
    ops: Ops[Array]
    _layers: Sequence[object]
    _head: Matmul[Array]

    @abstractmethod
    def forward(self, batch: Batch[Array, Any], pool: Array) -> Array:
        """Write the batch's tokens to the pool, and return the logits of its `logit_rows`."""

    def self_draft(self) -> Self:
        """Return a copy with 4-bit weights, which drafts tokens for this model."""
        twin = self.with_draft_head()
        twin._layers = tree_map(self.ops.self_draft, self._layers)
        return twin

    def with_draft_head(self) -> Self:
        twin = copy.copy(self)
        twin._head = self.ops.draft_head(self._head)
        return twin
