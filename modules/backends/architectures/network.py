"""The base of the tuned forwards."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, Self

import torch
from torch.utils._pytree import tree_map

from modules.backends.architectures.cache_layout import CacheLayout
from modules.kernels.ops import Batch, Matmul, Ops, Pools
from modules.kernels.plans import Array, AttentionPlan, HostArray, Plan, SequenceSlice, plan_attention


class Network(ABC, Generic[Array]):
    """A model's weights on a device, and its forward pass over the op set."""

    name: str
    vocabulary_size: int
    cache: CacheLayout
    context_size: int | None = None
    initial_state: torch.Tensor | None = None
    """As [layer, values], if it is not all zeros."""
    rope_switch: int = 0
    """The length past which LongRoPE turns every position differently, or 0."""
    has_mtp: bool = False
    idle_weights: int = 0
    """How many weights a token does not use, such as other experts'."""
    ops: Ops[Array]
    _layers: Sequence[object]
    _head: Matmul[Array]

    def plan(self, slices: Sequence[SequenceSlice], tokens: HostArray, logit_rows: Sequence[int]) -> Plan[HostArray]:
        """Plan all but the recurrence of a batch. `logit_rows` has a count for each slice."""
        return Plan(attention=self._plan_attention(slices))

    @abstractmethod
    def forward(self, batch: Batch[Array], pools: Pools[Array]) -> Array:
        """Write the batch's tokens to the pools, and return the logits of its `logit_rows`."""

    def self_draft(self) -> Self:
        """Return a copy with 4-bit weights, which drafts tokens for this model."""
        twin = self.with_draft_head()
        twin._layers = tree_map(self.ops.self_draft, self._layers)
        return twin

    def with_draft_head(self) -> Self:
        twin = copy.copy(self)
        twin._head = self.ops.draft_head(self._head)
        return twin

    def _plan_attention(self, slices: Sequence[SequenceSlice]) -> tuple[AttentionPlan[HostArray], ...]:
        sizes = self.ops.block_size, self.ops.span_size
        return tuple(plan_attention(slices, pool, *sizes) for pool in range(len(self.cache.kv_layers)))
