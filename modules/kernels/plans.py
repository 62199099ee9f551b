"""Batch metadata for the attention and recurrence kernels. It is computed on the host, once for all layers."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

HostArray = NDArray[Any]

_NARROWEST_TABLE: Final = 256  # blocks. Each width of block table needs recorded passes of its own


class DeviceArray(Protocol):
    """What a forward may do with a device's arrays, which are NumPy's on a CPU and torch's on a GPU."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def nbytes(self) -> int: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Any]: ...
    def __getitem__(self, index: Any, /) -> Any: ...
    def __setitem__(self, index: Any, value: Any, /) -> None: ...
    def __add__(self, other: Any, /) -> Any: ...
    def __sub__(self, other: Any, /) -> Any: ...
    def __mul__(self, other: Any, /) -> Any: ...


Array = TypeVar("Array", bound=DeviceArray)


class SequenceSlice(NamedTuple):
    """One sequence's part of a batch: `length` tokens from `position` on."""

    position: int
    length: int
    tables: Sequence[Sequence[int]]
    """Its block table in each pool of the paged KV cache."""
    branches: Sequence[int] = ()
    """For each of its last tokens, the index of an earlier one in the slice that it is an alternative to.

    Such a token is stored in the next slot, like any. But it has the other's position, and sees only what that sees.
    """
    long_rope: bool = False
    """Whether LongRoPE uses its long frequencies."""

    @property
    def positions(self) -> list[int]:
        start, end = self.position, self.position + self.length - len(self.branches)
        return [*range(start, end), *(start + index for index in self.branches)]

    def last(self, count: int) -> "SequenceSlice":
        """Return the slice of its last tokens, which must include every branch and what that is an alternative to."""
        skipped = self.length - count
        branches = [index - skipped for index in self.branches]
        return self._replace(position=self.position + skipped, length=count, branches=branches)


class RecurrentSlice(NamedTuple):
    """One sequence's part of a batch in the layers with a recurrent state."""

    source: int
    """The slot of the state to start from."""
    length: int
    targets: Mapping[int, int]
    """The slots for the states that are kept, by how many of its tokens they follow."""


class RoPE(NamedTuple):
    """A rotary position embedding. It turns the first of a head's dimensions, two for each frequency."""

    inverse_frequencies: NDArray[np.float32]
    scale: float = 1
    long_frequencies: NDArray[np.float32] | None = None
    """LongRoPE's, for all positions of a sequence that is longer than `original_context`."""
    query_growth: float = 0
    """Llama 4's attention temperature: how fast queries grow with each `original_context` before them."""
    original_context: int = 1


class Rotations(NamedTuple, Generic[Array]):
    """A RoPE at a batch's positions, with a row for each token."""

    cos: Array
    sin: Array
    query_scales: Array


class AttentionPlan(NamedTuple, Generic[Array]):
    """Where a batch's keys and values are in one pool."""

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


class Plan(NamedTuple, Generic[Array]):
    """All that a model's layers need to know of a batch. What none of them needs is empty."""

    attention: tuple[AttentionPlan[Array], ...] = ()
    """One for each KV pool."""
    rotations: tuple[Rotations[Array], ...] = ()
    """One for each of the model's RoPEs."""
    recurrence: RecurrencePlan[Array] | None = None
    layer_inputs: Array | None = None
    """Per-layer embeddings, as [layer, token, width]."""
    tail: "Plan[Array] | None" = None
    """The plan of only the tokens that need logits, for the layers after the last that writes to a cache."""


def plan_attention(slices: Sequence[SequenceSlice], pool: int, block: int, span: int) -> AttentionPlan[HostArray]:
    """Plan a batch for one pool, with blocks and spans of the given sizes."""
    width = max([_NARROWEST_TABLE, *(len(each.tables[pool]) for each in slices)])
    tables = np.zeros((len(slices), 1 << (width - 1).bit_length()), np.int64)
    slots: list[int] = []
    spans = []
    for row, (position, count, own, *_) in enumerate(slices):
        tables[row, : len(own[pool])] = blocks = own[pool]
        spans += [(len(slots) + at, min(span, count - at), position + at, row) for at in range(0, count, span)]
        slots += [blocks[at // block] * block + at % block for at in range(position, position + count)]
    return AttentionPlan(
        slots=np.array(slots, np.int64),
        positions=np.array([position for each in slices for position in each.positions], np.int64),
        spans=np.array(spans, np.int64).reshape(-1, 4),
        block_tables=tables,
    )


def plan_rotations(slices: Sequence[SequenceSlice], rope: RoPE) -> Rotations[HostArray]:
    positions = np.array([position for each in slices for position in each.positions], np.float32)
    frequencies, query_scales = rope.inverse_frequencies, np.ones_like(positions)
    if rope.long_frequencies is not None:
        is_long = np.array([each.long_rope for each in slices for _ in range(each.length)], bool)
        frequencies = np.where(is_long[:, None], rope.long_frequencies, frequencies)
    if rope.query_growth:
        query_scales += rope.query_growth * np.log1p(positions // rope.original_context)
    angles = positions[:, None] * frequencies
    return Rotations(cos=np.cos(angles) * rope.scale, sin=np.sin(angles) * rope.scale, query_scales=query_scales)


def plan_recurrence(slices: Sequence[RecurrentSlice]) -> RecurrencePlan[HostArray]:
    table: list[tuple[int, int, int]] = []
    slots: list[int] = []
    for source, length, targets in slices:
        table.append((len(slots), length, source))
        slots += [targets.get(count, -1) for count in range(1, length + 1)]
    return RecurrencePlan(slices=np.array(table, np.int64), target_slots=np.array(slots, np.int64))


def arrays_in(tree: Any) -> list[Any]:
    """Return the arrays in nested tuples, in order. torch's pytrees take ten times as long."""
    if isinstance(tree, tuple):
        return [array for part in tree for array in arrays_in(part)]
    return [] if tree is None else [tree]


def with_arrays(tree: Any, arrays: Iterator[Any]) -> Any:
    """Return nested tuples like these, which hold other arrays."""
    if isinstance(tree, tuple):
        return getattr(tree, "_make", tuple)(with_arrays(part, arrays) for part in tree)
    return None if tree is None else next(arrays)
