"""The prefix cache: finished jobs' sequences, so that a prompt that begins like one of them prefills only the rest."""

from collections.abc import Iterable
from typing import Final

from modules.backends.contract import Backend
from modules.engine.disk_cache import DiskCache
from modules.engine.sequence import Sequence

CACHED_SEQUENCES: Final = 16
_STOP_TOKENS: Final = 16  # the longest tail of a cached sequence that may be only its stop
_WORTH_A_SNAPSHOT: Final = 32  # tokens
_RESTORE_COST: Final = 1 / 16  # of reading a token from the disk, beside computing it


class PrefixCache:
    """Matches by exact tokens, so nothing stale, such as the tokens of a stop, can reach another prompt."""

    def __init__(self, backend: Backend, disk: DiskCache | None = None) -> None:
        self._backend, self.disk = backend, disk
        self._cached: list[Sequence] = []  # the oldest first

    def open(self, sequence: Sequence, running: Iterable[Sequence]) -> None:
        """Open a sequence with the longest cache hit from a cached or running one, or from the disk."""
        others = [*self._cached, *running]
        length, source = _longest_hit(sequence, others)
        shared = max((sequence.common_prefix(other) for other in others if other is not sequence), default=0)
        # Two prompts part there, so a third may too.
        sequence.snapshots = sequence.snapshots | {shared if shared - length > _WORTH_A_SNAPSHOT else length}
        if self.disk and (on_disk := self.disk.lookup(sequence)) - length > on_disk * _RESTORE_COST:
            self.disk.restore(sequence, on_disk)
        if sequence.is_open:
            return
        if length:
            sequence.open_from(source, length)
        else:
            sequence.open(self._backend)

    def cached_tokens(self, sequence: Sequence) -> int:
        """Return how many of its tokens are cached. Thread-safe, because a cached sequence no longer changes."""
        sequence.choose_rope(self._backend.rope_switch)
        return max(_longest_hit(sequence, list(self._cached))[0], self.disk.lookup(sequence) if self.disk else 0)

    def insert(self, sequence: Sequence) -> None:
        """Take over a finished sequence. It replaces those that it continues, also if they end in a stop."""
        if not sequence.computed:
            return sequence.close()
        if self.disk:
            self.disk.save(sequence)
        sequence.compact()
        for other in list(self._cached):
            shared = sequence.common_prefix(other)
            if (
                shared == sequence.length < other.length
                and other.rewind_point(shared - 1) == shared - 1
                and not self._backend.recurrent
            ):
                return sequence.close()
            if shared >= max(min(other.length, other.prompt_length), other.length - _STOP_TOKENS):
                self._cached.remove(other)
                other.close()
        self._cached.append(sequence)
        if len(self._cached) > CACHED_SEQUENCES:
            self._cached.pop(0).close()
        return None

    def evict(self, room: int) -> None:
        """Evict the oldest sequences until the rest fit in `room` bytes."""
        excess = sum(sequence.held_bytes for sequence in self._cached) - room
        if self.disk and excess + self.disk.release() > 0:
            self.disk.release(wait=True)
        while self._cached and excess > 0:
            excess -= self._cached[0].held_bytes
            self._cached.pop(0).close()


def _longest_hit(sequence: Sequence, others: Iterable[Sequence]) -> tuple[int, Sequence]:
    hits = ((other.cache_hit_for(sequence), other) for other in others)
    return max(hits, key=lambda hit: hit[0], default=(0, sequence))
