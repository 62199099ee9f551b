"""The back end of a tuned attention model. Sequences share one pool of blocks, and copy a block only to write in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from modules.backends.architectures.llama import Llama
from modules.backends.contract import Feed, Logits
from modules.backends.tuned import CACHE_FULL, TunedBackend
from modules.errors import ModelError
from modules.kernels.ops import Extent


@dataclass
class _Sequence:
    blocks: list[int]
    length: int


class PagedBackend(TunedBackend[Llama]):
    def _make_pool(self) -> None:
        network, self._size = self._network, self._network.ops.block_size
        self._block_bytes = network.ops.block_bytes(*network.cache_shape)
        count = self.budget // self._block_bytes
        if not count:
            raise ModelError(f"its cache needs at least {self._block_bytes / 1e9:.2g} GB. Raise --cache-size.")
        self._pool = network.ops.pool(count, *network.cache_shape)
        self._users: list[int] = []  # of each block that was ever handed out
        self._free: list[int] = []
        self.context_size = min(network.context_size, count * self._size)

    def cache_bytes(self, length: int) -> int:
        return self._blocks_for(length) * self._block_bytes

    def open(self, source: Sequence[int] = ()) -> _Sequence:
        return _Sequence([], 0)

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        logits = self._compute(feeds, [self._make_room(feed.sequence, len(feed.tokens)) for feed in feeds])
        for feed in feeds:
            feed.sequence.length += len(feed.tokens)
        return logits

    def fork(self, sequence: _Sequence) -> _Sequence:
        for block in sequence.blocks:
            self._users[block] += 1
        return _Sequence(list(sequence.blocks), sequence.length)

    def rewind(self, sequence: _Sequence, length: int) -> int:
        while len(sequence.blocks) > self._blocks_for(length):
            self._give_back(sequence.blocks.pop())
        sequence.length = length
        return length

    def free(self, sequence: Any) -> None:
        self.rewind(sequence, 0)

    def _make_room(self, sequence: _Sequence, count: int) -> Extent:
        blocks, partial = sequence.blocks, sequence.length // self._size
        if partial < len(blocks) and self._users[shared := blocks[partial]] > 1:
            blocks[partial] = self._take()
            self._pool[blocks[partial]] = self._pool[shared]
            self._give_back(shared)
        while len(blocks) < self._blocks_for(sequence.length + count):
            blocks.append(self._take())
        return Extent(sequence.length, count, blocks)

    def _blocks_for(self, length: int) -> int:
        return -(-length // self._size)

    def _take(self) -> int:
        if not self._free:
            if len(self._users) == len(self._pool):
                raise ModelError(CACHE_FULL)
            self._free.append(len(self._users))
            self._users.append(0)
        block = self._free.pop()
        self._users[block] = 1
        return block

    def _give_back(self, block: int) -> None:
        self._users[block] -= 1
        if not self._users[block]:
            self._free.append(block)
