"""The paged KV cache of a tuned attention model. Sequences share blocks by reference count, with copy-on-write."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic

from modules.backends.architectures.decoder import Decoder
from modules.backends.contract import BatchItem, Logits
from modules.backends.tuned import CACHE_FULL, TunedBackend
from modules.errors import ModelError
from modules.kernels.plans import Array, SequenceSlice


@dataclass
class BlockTable:
    """One sequence's blocks, and how many tokens they hold."""

    blocks: list[int]
    length: int


class PagedKVCache(Generic[Array]):
    """A pool of blocks, and their allocator."""

    def __init__(self, pool: Array, block_size: int) -> None:
        self.pool = pool
        self.ref_counts: list[int] = []
        """For each block that was ever allocated."""
        self._block_size = block_size
        self._free: list[int] = []

    def blocks_for(self, length: int) -> int:
        return -(-length // self._block_size)

    def fork(self, table: BlockTable) -> BlockTable:
        for block in table.blocks:
            self.ref_counts[block] += 1
        return BlockTable(blocks=list(table.blocks), length=table.length)

    def truncate(self, table: BlockTable, length: int) -> None:
        while len(table.blocks) > self.blocks_for(length):
            self._release(table.blocks.pop())
        table.length = length

    def reserve(self, table: BlockTable, count: int, branches: Sequence[int] = ()) -> SequenceSlice:
        """Make room for `count` more tokens. A shared block is copied before it is written."""
        blocks, partial = table.blocks, table.length // self._block_size
        if partial < len(blocks) and self.ref_counts[blocks[partial]] > 1:
            shared, blocks[partial] = blocks[partial], self._allocate()
            self.pool[blocks[partial]] = self.pool[shared]
            self._release(shared)
        while len(blocks) < self.blocks_for(table.length + count):
            blocks.append(self._allocate())
        return SequenceSlice(position=table.length, length=count, blocks=blocks, branches=branches)

    def slot(self, table: BlockTable, position: int) -> int:
        block, offset = divmod(position, self._block_size)
        return table.blocks[block] * self._block_size + offset

    def _allocate(self) -> int:
        if not self._free:
            if len(self.ref_counts) == len(self.pool):
                raise ModelError(CACHE_FULL)
            self._free.append(len(self.ref_counts))
            self.ref_counts.append(0)
        block = self._free.pop()
        self.ref_counts[block] = 1
        return block

    def _release(self, block: int) -> None:
        self.ref_counts[block] -= 1
        if not self.ref_counts[block]:
            self._free.append(block)


class PagedBackend(TunedBackend[Decoder[Any], BlockTable]):
    """The back end of a tuned attention model."""

    def _allocate_cache(self) -> None:
        network, ops = self._network, self._network.ops
        self._block_bytes = ops.kv_block_bytes(*network.kv_shape)
        count = self.budget // self._block_bytes
        if not count:
            raise ModelError(f"its cache needs at least {self._block_bytes / 1e9:.2g} GB. Raise --cache-size.")
        self.kv_cache = PagedKVCache(ops.kv_pool(count, *network.kv_shape), ops.block_size)
        self.verifies_branches = ops.move_token is not None
        self.context_size = min(network.context_size, count * ops.block_size)

    def cache_bytes(self, length: int) -> int:
        return self.kv_cache.blocks_for(length) * self._block_bytes

    def open(self, source: Sequence[int] = ()) -> BlockTable:
        return BlockTable(blocks=[], length=0)

    def forward(self, items: Sequence[BatchItem[BlockTable]]) -> list[Logits]:
        slices = [self.kv_cache.reserve(item.cache, len(item.tokens), item.branches) for item in items]
        logits = self._run(items, self._network.plan(slices), self.kv_cache.pool)
        for item in items:
            item.cache.length += len(item.tokens)
        return logits

    def fork(self, cache: BlockTable) -> BlockTable:
        return self.kv_cache.fork(cache)

    def rewind(self, cache: BlockTable, length: int) -> int:
        self.kv_cache.truncate(cache, length)
        return length

    def keep_branch(self, cache: BlockTable, stored_at: int, position: int) -> None:
        network, kv_cache = self._network, self.kv_cache
        assert network.ops.move_token
        slots = kv_cache.slot(cache, stored_at), kv_cache.slot(cache, position)
        network.ops.move_token(kv_cache.pool, *slots, network.kv_shape[2])

    def free(self, cache: BlockTable) -> None:
        self.rewind(cache, 0)
