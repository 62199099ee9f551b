"""The cache of a model on our kernels: paged keys and values, sliding windows and recurrent states, in any mix."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Final, Self

import torch

from modules.backends.architectures.network import Network
from modules.backends.contract import MAX_DRAFT_TOKENS, STATE_PART, BatchItem, CachePart
from modules.backends.kv_cache.pools import FREED, BlockPool, Slot, StatePool
from modules.backends.kv_cache.snapshots import SnapshotLimits, Snapshots
from modules.errors import ModelError
from modules.kernels.layer_options import NO_WINDOW
from modules.kernels.ops import Pools
from modules.kernels.plans import HostArray, RecurrentSlice, SequenceSlice

_SLACK: Final = 64  # tokens by which a sliding window can always roll back, for draft tokens and stops
_TYPICAL_LENGTH: Final = 32768  # the pools share the budget as a sequence of this length needs them
_MOST_STATES: Final = 1 << 16


@dataclass
class SequenceCache:
    tables: list[list[int]]
    """Its block table in each KV pool."""
    snapshots: Snapshots[Slot | None]
    """Without a recurrent state, they only keep a sliding window's blocks."""
    length: int = 0


class PagedCache:
    """A network's pools, within a budget of bytes, and the operations on one sequence's part of them."""

    def __init__(self, network: Network[Any], budget: int, prefill_chunk: int) -> None:
        ops, layout = network.ops, network.cache
        self._ops, self._shapes, self._budget, self._chunk = ops, list(layout.kv_layers), budget, prefill_chunk
        self.has_state = bool(layout.state_layers)
        self._forgets = self.has_state or any(shape.window != NO_WINDOW for shape in self._shapes)
        dimensions = [(layers, shape.kv_heads, shape.head_size) for shape, layers in layout.kv_layers.items()]
        unit_bytes = [
            *(ops.kv_pool(1, *each).nbytes for each in dimensions),
            4 * layout.state_layers * layout.state_size,
        ]
        windows = [0 if shape.window == NO_WINDOW else shape.window // ops.block_size for shape in self._shapes]
        self._limits = SnapshotLimits.within(budget, _total([*windows, 1], unit_bytes))
        typical = self._units(min(network.context_size or _TYPICAL_LENGTH, _TYPICAL_LENGTH))
        *counts, slots = (budget * units // _total(typical, unit_bytes) for units in typical)
        if not all(counts):
            least = _total(typical, unit_bytes) / min(typical[:-1])
            raise ModelError(f"its cache needs at least {least / 1e9:.2g} GB. Raise --cache-size.")
        self._capacities = [*counts, min(max(slots, typical[-1]), _MOST_STATES)]
        self.kv = [
            BlockPool(ops.kv_pool(count, *each), ops.block_size, shape.window)
            for count, each, shape in zip(counts, dimensions, self._shapes, strict=True)
        ]
        self._states = StatePool(ops.state_pool(self._capacities[-1] + 1, layout.state_layers, layout.state_size))
        self.pools = Pools(kv=tuple(pool.array for pool in self.kv), states=self._states.array)
        self._initial = self._new_state(network.initial_state) if self.has_state else None
        longest = self._units(network.context_size or 0)
        limits = (count * ops.block_size for count, need in zip(counts, longest, strict=False) if count < need)
        self.context_size = min(limits, default=network.context_size)

    def for_drafting(self) -> Self:
        """Return a view of the same pools, for passes that add draft tokens one by one."""
        view = copy.copy(self)
        view._limits = self._limits.for_drafting()
        return view

    def most_bytes(self, length: int) -> int:
        return self._share(self._units(length))

    def held_bytes(self, cache: SequenceCache) -> int:
        blocks = [len(table) - table.count(FREED) for table in cache.tables]
        return self._share([*blocks, len(cache.snapshots.all) - 1 if self.has_state else 0])

    def open(self) -> SequenceCache:
        return SequenceCache(tables=[[] for _ in self.kv], snapshots=Snapshots(self._initial))

    def fork(self, cache: SequenceCache) -> SequenceCache:
        tables = [pool.fork(table) for pool, table in zip(self.kv, cache.tables, strict=True)]
        return SequenceCache(tables=tables, snapshots=cache.snapshots.fork(), length=cache.length)

    def rewind_point(self, cache: SequenceCache, length: int) -> int:
        if not self._forgets:
            return length
        known = sorted((at for at in cache.snapshots.all if at <= length), reverse=True)
        candidates = known if self.has_state else [length, *known]
        return next(
            at for at in candidates if all(map(lambda pool, table: pool.holds(table, at), self.kv, cache.tables))
        )

    def rewind(self, cache: SequenceCache, length: int) -> int:
        cache.length = self.rewind_point(cache, length)
        cache.snapshots.rewind(cache.length)
        for pool, table in zip(self.kv, cache.tables, strict=True):
            pool.truncate(table, cache.length)
        return cache.length

    def reserve(self, item: BatchItem[SequenceCache]) -> tuple[SequenceSlice, dict[int, Slot | None]]:
        """Make room for an item's tokens. Returns its slice, and the states that its pass begins with and writes."""
        cache, start, count = item.cache, item.cache.length, len(item.tokens)
        for pool, table in zip(self.kv, cache.tables, strict=True):
            if pool.window < start and pool.blocks_for(start + count) > len(table):
                pool.slide(table, start - _SLACK, cache.snapshots.boundaries)
            pool.reserve(table, start, count)
        part = SequenceSlice(start, count, tables=cache.tables, branches=item.branches, long_rope=item.long_rope)
        if not self._forgets:
            return part, {}
        cache.snapshots.forget_before(start - self._limits.recent)
        if not self.has_state:
            return part, dict.fromkeys([start, *item.snapshots, start + count])
        # A few rows are draft tokens, and each needs a state to roll back to. Many are a prompt being scored.
        last = item.logit_rows if 0 < item.logit_rows <= MAX_DRAFT_TOKENS + 1 else 1
        kept = {*item.snapshots, *range(start + count - last + 1, start + count + 1)} - {start}
        return part, {start: cache.snapshots.all[start], **{at: self._states.allocate() for at in kept}}

    def commit(self, item: BatchItem[SequenceCache], states: dict[int, Slot | None]) -> None:
        """Take over what the item's pass has written."""
        item.cache.length += len(item.tokens)
        if states:
            item.cache.snapshots.record(states, item.snapshots, self._limits)

    def keep_branch(self, cache: SequenceCache, stored_at: int, position: int) -> None:
        assert self._ops.move_token
        for pool, table, shape in zip(self.kv, cache.tables, self._shapes, strict=True):
            self._ops.move_token(pool.array, pool.slot(table, stored_at), pool.slot(table, position), shape.head_size)

    def parts(self, length: int) -> Iterator[CachePart]:
        if self.has_state:
            yield CachePart(length, STATE_PART)
        for index, pool in enumerate(self.kv):
            for place in pool.needed_at(length):
                yield CachePart(min((place + 1) * self._ops.block_size, length), f"kv{index}")

    def export(self, cache: SequenceCache, part: CachePart) -> list[HostArray]:
        if part.name == STATE_PART:
            slot = cache.snapshots.all[part.end]
            assert slot
            return [torch.as_tensor(self.pools.states[slot.index]).cpu().numpy()]
        index, (place, last) = int(part.name.removeprefix("kv")), divmod(part.end - 1, self._ops.block_size)
        block = self.pools.kv[index][cache.tables[index][place]]
        return [self._ops.export_block(block, last + 1, self._shapes[index].head_size)]

    def restore(self, cache: SequenceCache, length: int, read: Callable[[CachePart], list[HostArray]]) -> None:
        state, cache.tables = None, [[FREED] * pool.blocks_for(length) for pool in self.kv]
        for part in self.parts(length):
            stored = torch.from_numpy(read(part)[0])
            if part.name == STATE_PART:
                state = self._new_state(stored)
                continue
            index, place = int(part.name.removeprefix("kv")), (part.end - 1) // self._ops.block_size
            cache.tables[index][place] = block = self.kv[index].allocate()
            target = torch.as_tensor(self.pools.kv[index][block])
            target.copy_(stored.view(target.dtype))
        cache.length = length
        cache.snapshots.record({length: state}, [length], self._limits)

    def _new_state(self, values: torch.Tensor | None) -> Slot:
        slot = self._states.allocate()
        torch.as_tensor(self.pools.states[slot.index])[:] = 0 if values is None else values
        return slot

    def _units(self, length: int) -> list[int]:
        """Return the most blocks of each pool that a sequence takes, and then the most states."""
        size, kept = self._ops.block_size, self._limits.boundaries + 1
        most = [kept * (shape.window + 2 * size) + _SLACK + self._chunk for shape in self._shapes]
        return [
            *(-(-min(length, tokens) // size) for tokens in most),
            self._limits.most_states if self.has_state else 0,
        ]

    def _share(self, units: Sequence[int]) -> int:
        """Charge for the pool of which the most is taken. So what fits the budget fits every pool."""
        return max(count * self._budget // max(most, 1) for count, most in zip(units, self._capacities, strict=True))


def recurrent_slice(states: dict[int, Slot | None]) -> RecurrentSlice:
    slots, start = {at: slot.index for at, slot in states.items() if slot}, min(states)
    source = slots.pop(start)
    return RecurrentSlice(source, length=max(states) - start, targets={at - start: slot for at, slot in slots.items()})


def _total(counts: Sequence[int], sizes: Sequence[int]) -> int:
    return sum(count * size for count, size in zip(counts, sizes, strict=True))
