"""Batch metadata for the attention and recurrence kernels. It is computed on the host, once for all layers."""

from collections.abc import Iterator, Sequence
from typing import Any, Final, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

HostArray = NDArray[Any]

_NARROWEST_TABLE: Final = 256  # blocks. Each width of block table needs recorded passes of its own


class DeviceArray(Protocol):
    """What a forward may do with a device's arrays, which are NumPy's on a CPU and torch's on a GPU."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Any]: ...
    def __getitem__(self, index: Any, /) -> Any: ...
    def __setitem__(self, index: Any, value: Any, /) -> None: ...
    def __add__(self, other: Any, /) -> Any: ...
    def __sub__(self, other: Any, /) -> Any: ...
    def __mul__(self, other: Any, /) -> Any: ...


Array = TypeVar("Array", bound=DeviceArray)


class SequenceSlice(NamedTuple):
    """One sequence's part of a batch in an attention model: `length` tokens from `position` on."""

    position: int
    length: int
    blocks: Sequence[int]
    """Its block table in the paged KV cache."""
    branches: Sequence[int] = ()
    """For each of its last tokens, the index of an earlier one in the slice that it is an alternative to.

    Such a token is stored in the next slot, like any. But it has the other's position, and sees only what that sees.
    """


class RecurrentSlice(NamedTuple):
    """One sequence's part of a batch in a recurrent model."""

    source: int
    """The slot of the state to start from."""
    length: int
    targets: Sequence[int]
    """The slots for the states after its last tokens."""


class RoPE(NamedTuple):
    """A rotary position embedding, or several along a first axis, which a plan's `cos` and `sin` then have too."""

    inverse_frequencies: NDArray[np.float32]
    scale: float | NDArray[np.float32]


class AttentionPlan(NamedTuple, Generic[Array]):
    """What the attention kernels need to know of a batch."""

    cos: Array
    sin: Array
    slots: Array
    """Where each token is stored: its block times the block size, plus its offset in the block."""
    positions: Array
    spans: Array
    """A row for each few tokens of a sequence: first index in the batch, count, position, and block table."""
    block_tables: Array


class RecurrencePlan(NamedTuple, Generic[Array]):
    """What the recurrence kernels need to know of a batch."""

    slices: Array
    """A row for each sequence: first index in the batch, count, and the slot that it starts from."""
    target_slots: Array
    """The slot for the state after each token, or -1 if that is not kept."""


def plan_attention(slices: Sequence[SequenceSlice], rope: RoPE, block: int, span: int) -> AttentionPlan[HostArray]:
    """Plan a batch for blocks and spans of the given sizes."""
    width = max(_NARROWEST_TABLE, *(len(each.blocks) for each in slices))
    tables = np.zeros((len(slices), 1 << (width - 1).bit_length()), np.int64)
    places: list[tuple[int, int, int]] = []
    spans = []
    for row, (position, count, blocks, branches) in enumerate(slices):
        tables[row, : len(blocks)] = blocks
        spans += [(len(places) + at, min(span, count - at), position + at, row) for at in range(0, count, span)]
        offsets = [*range(count - len(branches)), *branches]
        places += [(row, position + at, position + offset) for at, offset in enumerate(offsets)]
    table_rows, stored, positions = np.array(places, np.int64).T.copy()
    angles = positions[:, None].astype(np.float32) * rope.inverse_frequencies[..., None, :]
    cos, sin = (function(angles) * rope.scale for function in (np.cos, np.sin))
    slots = tables[table_rows, stored // block] * block + stored % block
    return AttentionPlan(
        cos=cos, sin=sin, slots=slots, positions=positions, spans=np.array(spans, np.int64), block_tables=tables
    )


def plan_recurrence(slices: Sequence[RecurrentSlice]) -> RecurrencePlan[HostArray]:
    table: list[tuple[int, int, int]] = []
    slots: list[int] = []
    for source, length, targets in slices:
        table.append((len(slots), length, source))
        slots += [*[-1] * (length - len(targets)), *targets]
    return RecurrencePlan(slices=np.array(table, np.int64), target_slots=np.array(slots, np.int64))
