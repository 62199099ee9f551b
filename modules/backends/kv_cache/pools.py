"""The allocators of a tuned model's cache: blocks of keys and values, and slots for recurrent states."""

from collections.abc import Iterable
from typing import Final, Generic

from modules.errors import ModelError
from modules.kernels.plans import Array

CACHE_FULL: Final = "The cache is full. Use fewer beams or a shorter text, or raise --cache-size."
FREED: Final = -1
"""In a block table, a block that has left the sliding window."""


class BlockPool(Generic[Array]):
    """The blocks of the layers of one shape. Block tables share them by reference count, with copy-on-write."""

    def __init__(self, array: Array, block_size: int, window: int) -> None:
        self.array, self.window, self._block_size = array, window, block_size
        self.ref_counts: list[int] = []
        """For each block that was ever allocated."""
        self._free: list[int] = []

    def blocks_for(self, length: int) -> int:
        return -(-length // self._block_size)

    def needed_at(self, length: int) -> range:
        """Return the places in a table that the token after `length` others reads."""
        return range(max(length - self.window + 1, 0) // self._block_size, self.blocks_for(length))

    def holds(self, table: list[int], length: int) -> bool:
        return FREED not in table[self.needed_at(length).start : self.blocks_for(length)]

    def slot(self, table: list[int], position: int) -> int:
        block, offset = divmod(position, self._block_size)
        return table[block] * self._block_size + offset

    def fork(self, table: list[int]) -> list[int]:
        for block in table:
            if block != FREED:
                self.ref_counts[block] += 1
        return list(table)

    def truncate(self, table: list[int], length: int) -> None:
        while len(table) > self.blocks_for(length):
            self._release(table.pop())

    def reserve(self, table: list[int], length: int, count: int) -> None:
        """Make room for `count` tokens after `length`. A shared block is copied before it is written."""
        partial = length // self._block_size
        if partial < len(table) and self.ref_counts[table[partial]] > 1:
            shared, table[partial] = table[partial], self.allocate()
            self.array[table[partial]] = self.array[shared]
            self._release(shared)
        while len(table) < self.blocks_for(length + count):
            table.append(self.allocate())

    def slide(self, table: list[int], length: int, snapshots: Iterable[int]) -> None:
        """Free the blocks that are needed neither from `length` on nor at a snapshot."""
        for place in set(range(self.needed_at(length).start)).difference(*map(self.needed_at, snapshots)):
            self._release(table[place])
            table[place] = FREED

    def allocate(self) -> int:
        if not self._free:
            if len(self.ref_counts) == len(self.array):
                raise ModelError(CACHE_FULL)
            self._free.append(len(self.ref_counts))
            self.ref_counts.append(0)
        block = self._free.pop()
        self.ref_counts[block] = 1
        return block

    def _release(self, block: int) -> None:
        if block != FREED:
            self.ref_counts[block] -= 1
            if not self.ref_counts[block]:
                self._free.append(block)


class Slot:
    """A place for one state. It is freed when the last reference to it goes."""

    def __init__(self, free: list[int], index: int) -> None:
        self._free, self.index = free, index

    def __del__(self) -> None:
        self._free.append(self.index)


class StatePool(Generic[Array]):
    def __init__(self, array: Array) -> None:
        self.array, self._free = array, list(reversed(range(len(array))))

    def allocate(self) -> Slot:
        if not self._free:
            raise ModelError(CACHE_FULL)
        return Slot(self._free, self._free.pop())
