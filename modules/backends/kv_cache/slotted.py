"""The state cache of a tuned recurrent model: one pool, with a slot for each snapshot."""

from collections.abc import Sequence
from typing import Any

import torch

from modules.backends.architectures.rwkv import Rwkv
from modules.backends.contract import MAX_DRAFT_TOKENS, BatchItem, Logits
from modules.backends.kv_cache.recurrent import MOST_STATES, RecurrentBackend, Snapshots
from modules.backends.tuned import CACHE_FULL, TunedBackend
from modules.errors import ModelError
from modules.kernels.plans import RecurrentSlice, plan_recurrence


class _Slot:
    """A slot of the pool. It is freed when the last reference to it goes."""

    def __init__(self, free: list[int]) -> None:
        self._free, self.index = free, free.pop()

    def __del__(self) -> None:
        self._free.append(self.index)


class SlottedBackend(RecurrentBackend[_Slot], TunedBackend[Rwkv[Any], Snapshots[_Slot]]):
    """The back end of a tuned recurrent model."""

    def _allocate_cache(self) -> None:
        initial, ops = self._network.initial_state, self._network.ops
        self._state_bytes = initial.nbytes
        count = min(max(self.budget // self._state_bytes, MOST_STATES) + 1, 1 << 16)
        self._pool, self._free = ops.state_pool(count, *initial.shape), list(reversed(range(count)))
        self._initial = self._from_tensors([initial])

    def _as_tensors(self, state: _Slot) -> list[torch.Tensor]:
        return [torch.from_numpy(self._network.ops.to_host(self._pool[state.index]))]

    def _from_tensors(self, parts: list[torch.Tensor]) -> _Slot:
        slot = self._allocate()
        self._pool[slot.index] = self._network.ops.array(parts[0])
        return slot

    def _advance(self, items: Sequence[BatchItem], states: list[_Slot]) -> list[tuple[Logits, list[_Slot]]]:
        # A few rows are draft tokens, and each needs a snapshot to roll back to. Many are a prompt being scored.
        counts = (item.logit_rows if 0 < item.logit_rows <= MAX_DRAFT_TOKENS + 1 else 1 for item in items)
        targets = [[self._allocate() for _ in range(count)] for count in counts]
        slices = [
            RecurrentSlice(source=state.index, length=len(item.tokens), targets=[slot.index for slot in slots])
            for item, state, slots in zip(items, states, targets, strict=True)
        ]
        return list(zip(self._run(items, plan_recurrence(slices), self._pool), targets, strict=True))

    def _allocate(self) -> _Slot:
        if not self._free:
            raise ModelError(CACHE_FULL)
        return _Slot(self._free)
