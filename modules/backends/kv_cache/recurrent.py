"""The cache of a recurrent model: snapshots of a sequence's state, which are the only points that it can rewind to."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, Generic, TypeVar

import torch
from safetensors.torch import load, save

from modules.backends.contract import MAX_DRAFT_TOKENS, Backend, BatchItem, Logits
from modules.kernels.checksums import verified, with_checksum

_RECENT: Final = 12 + MAX_DRAFT_TOKENS
_BOUNDARIES: Final = 6
MOST_STATES: Final = _RECENT + _BOUNDARIES + MAX_DRAFT_TOKENS + 1  # of one sequence, in the middle of a pass

State = TypeVar("State")


@dataclass
class Snapshots(Generic[State]):
    """One sequence's states, by length. A state never changes, so forks share them."""

    recent: dict[int, State]
    """After the latest tokens, to roll back a stop or rejected draft tokens."""
    boundaries: dict[int, State]
    """Before and after prefill chunks, which is where turns begin and end."""

    @property
    def current(self) -> State:
        return self.recent[max(self.recent)]


class RecurrentBackend(Backend[Snapshots[State]], Generic[State]):
    """The base of the back ends of recurrent models."""

    recurrent = True
    _initial: State
    _state_bytes: int

    def cache_bytes(self, length: int) -> int:
        return MOST_STATES * self._state_bytes

    def open(self, source: Sequence[int] = ()) -> Snapshots[State]:
        return Snapshots(recent={0: self._initial}, boundaries={})

    def forward(self, items: Sequence[BatchItem[Snapshots[State]]]) -> list[Logits]:
        results = self._advance(items, [item.cache.current for item in items])
        for (cache, tokens, logit_rows, *_), (_, states) in zip(items, results, strict=True):
            start = max(cache.recent)
            after = dict(enumerate(states, start + len(tokens) - len(states) + 1))
            if not logit_rows:  # only a prefill chunk needs no logits
                cache.boundaries = _latest(cache.boundaries | {start: cache.current} | after, _BOUNDARIES)
            cache.recent = _latest(cache.recent | after, _RECENT)
        return [logits for logits, _ in results]

    def fork(self, cache: Snapshots[State]) -> Snapshots[State]:
        return Snapshots(recent=dict(cache.recent), boundaries=dict(cache.boundaries))

    def rewind(self, cache: Snapshots[State], length: int) -> int:
        known = {0: self._initial} | cache.boundaries | cache.recent
        cache.recent = _latest({at: state for at, state in known.items() if at <= length}, _RECENT)
        cache.boundaries = {at: state for at, state in cache.boundaries.items() if at <= length}
        return max(cache.recent)

    def rewind_point(self, cache: Snapshots[State], length: int) -> int:
        return max(at for at in (0, *cache.boundaries, *cache.recent) if at <= length)

    def compact(self, cache: Snapshots[State]) -> None:
        # The last one or two tokens may be tokenised differently once more text follows them.
        cache.recent = _latest(cache.recent, 3)

    def free(self, cache: Snapshots[State]) -> None:
        cache.recent, cache.boundaries = {}, {}

    def export(self, cache: Snapshots[State], length: int) -> bytes:
        parts = self._as_tensors((cache.boundaries | cache.recent)[length])
        return with_checksum(save({str(index): part.contiguous().clone() for index, part in enumerate(parts)}))

    def restore(self, exported: bytes, length: int) -> Snapshots[State]:
        parts = load(verified(exported))
        state = self._from_tensors([parts[str(index)] for index in range(len(parts))])
        return Snapshots(recent={length: state}, boundaries={length: state})

    @abstractmethod
    def _as_tensors(self, state: State) -> list[torch.Tensor]: ...

    @abstractmethod
    def _from_tensors(self, parts: list[torch.Tensor]) -> State: ...

    @abstractmethod
    def _advance(self, items: Sequence[BatchItem], states: list[State]) -> list[tuple[Logits, list[State]]]:
        """Run each item from its state. Returns its logits, and the states after its last tokens."""


def _latest(states: dict[int, State], count: int) -> dict[int, State]:
    return dict(sorted(states.items())[-count:])
