"""Snapshots: the lengths that a sequence can rewind to, where its cache forgets by a recurrence or a sliding window."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Final, Generic, NamedTuple, Self, TypeVar

from modules.backends.contract import MAX_DRAFT_TOKENS, BatchItem

_INTERVAL: Final = 64  # tokens, at least, between the snapshots that no turn asks for
_TURN_WEIGHT: Final = 16  # how much likelier a rewind is to a turn's boundary
_NEAR: Final = 256  # a rewind by a distance is taken to be as likely as 1 / (this + the distance)
_LARGE_STATE: Final = 16e6
_KEPT_AT_REST: Final = 3  # the last one or two tokens may be tokenised differently once more text follows them

State = TypeVar("State")


class SnapshotLimits(NamedTuple):
    recent: int
    """For how many of the latest tokens a state is kept, to roll back a stop."""
    boundaries: int

    @classmethod
    def within(cls, budget: int, snapshot_bytes: int) -> Self:
        boundaries = min(max(budget // 6 // max(snapshot_bytes, 1), 2), 8)
        return cls(recent=12 if snapshot_bytes < _LARGE_STATE else 4, boundaries=boundaries)

    @property
    def most_states(self) -> int:
        """Of one sequence, in the middle of a pass."""
        return self.recent + self.boundaries + MAX_DRAFT_TOKENS + 2

    def for_drafting(self) -> Self:
        """Return the limits of a model that adds draft tokens one by one, and then takes them back."""
        return self._replace(recent=self.recent + MAX_DRAFT_TOKENS)


@dataclass
class Snapshots(Generic[State]):
    """One sequence's states, by length. A state never changes, so forks share them."""

    initial: State
    recent: Mapping[int, State] = field(default_factory=dict)
    boundaries: Mapping[int, State] = field(default_factory=dict)
    """At turns and at intervals, further apart towards the start."""
    turns: frozenset[int] = frozenset()

    @property
    def all(self) -> dict[int, State]:
        return {0: self.initial, **self.boundaries, **self.recent}

    def fork(self) -> Self:
        return replace(self)

    def rewind_point(self, length: int) -> int:
        return max(at for at in self.all if at <= length)

    def rewind(self, length: int) -> None:
        self.recent, self.boundaries = _up_to(self.recent, length), _up_to(self.boundaries, length)

    def forget_before(self, length: int) -> None:
        self.recent = {at: state for at, state in self.recent.items() if at >= length}

    def compact(self) -> None:
        self.recent = dict(sorted(self.recent.items())[-_KEPT_AT_REST:])

    def is_due(self, length: int) -> bool:
        return length - max(self.boundaries, default=0) >= _INTERVAL

    def record(self, states: Mapping[int, State], turns: Collection[int], limits: SnapshotLimits) -> None:
        """Add the states before, within and after a pass."""
        start, end = min(states), max(states)
        is_due = self.is_due(start)
        self.recent = {**self.recent, **{at: state for at, state in states.items() if at not in turns or at == end}}
        if new := {at: state for at, state in states.items() if at and (at in turns or (at == start and is_due))}:
            kept = {**self.boundaries, **new}
            self.turns = self.turns.difference(new).union(turns).intersection(kept)
            while len(kept) > limits.boundaries:
                del kept[self._least_useful(sorted(kept), end)]
            self.boundaries = kept

    def _least_useful(self, lengths: list[int], end: int) -> int:
        """Return the boundary without which the least is expected to be prefilled again."""
        first_turn = min(self.turns, default=0)  # it ends the system prompt, which other requests share too

        def worth(before: int, at: int) -> float:
            distance = _NEAR if at == first_turn else _NEAR + end - at
            return (at - before) / distance * (_TURN_WEIGHT if at in self.turns else 1)

        return min(pairwise([0, *lengths]), key=lambda pair: worth(*pair))[1]


def split_at_snapshots(item: BatchItem, start: int) -> Iterator[BatchItem]:
    """Split an item that follows `start` tokens, for a model that gives only the state at the end of a pass."""
    count = len(item.tokens)
    for first, end in pairwise(sorted({0, count, *(at - start for at in item.snapshots)})):
        rows = min(max(item.logit_rows - (count - end), 0), end - first)
        yield item._replace(tokens=item.tokens[first:end], logit_rows=rows)


def _up_to(states: Mapping[int, State], length: int) -> dict[int, State]:
    return {at: state for at, state in states.items() if at <= length}
