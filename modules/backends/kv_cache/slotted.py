"""The back end of a tuned recurrent model. All states lie in one pool of slots."""

from collections.abc import Sequence
from typing import Any

import torch

from modules.backends.architectures.rwkv import Rwkv
from modules.backends.contract import MOST_GUESSES, Feed, Logits
from modules.backends.kv_cache.recurrent import MOST_STATES, RecurrentBackend
from modules.backends.tuned import CACHE_FULL, TunedBackend
from modules.errors import ModelError
from modules.kernels.ops import Run


class _Slot:
    """It is free again once no sequence holds it."""

    def __init__(self, free: list[int]) -> None:
        self._free, self.index = free, free.pop()

    def __del__(self) -> None:
        self._free.append(self.index)


class SlottedBackend(RecurrentBackend, TunedBackend[Rwkv]):
    def _make_pool(self) -> None:
        initial, ops = self._network.initial, self._network.ops
        self._state_bytes = initial.nbytes
        count = min(max(self.budget // self._state_bytes, MOST_STATES) + 1, 1 << 16)
        self._pool, self._free = ops.states(count, *initial.shape), list(reversed(range(count)))
        self._initial = self._from_tensors([initial])

    def _as_tensors(self, state: _Slot) -> list[torch.Tensor]:
        return [torch.from_numpy(self._network.ops.to_host(self._pool[state.index]))]

    def _from_tensors(self, parts: list[torch.Tensor]) -> _Slot:
        slot = self._take()
        self._pool[slot.index] = self._network.ops.array(parts[0])
        return slot

    def _advance(self, feeds: Sequence[Feed]) -> list[tuple[Logits, list[Any]]]:
        # Any of a few tokens may be a wrong guess. Many are a prompt that is being scored.
        kept = [
            [self._take() for _ in range(feed.logits if 0 < feed.logits <= MOST_GUESSES + 1 else 1)] for feed in feeds
        ]
        runs = [
            Run(feed.sequence.index, len(feed.tokens), [slot.index for slot in slots])
            for feed, slots in zip(feeds, kept, strict=True)
        ]
        return list(zip(self._compute(feeds, runs), kept, strict=True))

    def _take(self) -> _Slot:
        if not self._free:
            raise ModelError(CACHE_FULL)
        return _Slot(self._free)
