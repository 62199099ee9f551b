"""Sequences that finished jobs left behind, so that a prompt that begins the same way computes only the rest."""

from collections.abc import Sequence
from typing import Final

from modules.backends.contract import Backend
from modules.engine.disk_cache import DiskCache
from modules.engine.sequence import Lane

WARM_SEQUENCES: Final = 16
_STOP_TOKENS: Final = 16


class PrefixCache:
    """Reuse goes by exact tokens, so nothing stale, such as the tokens of a stop, can reach another prompt."""

    def __init__(self, backend: Backend, shelf: DiskCache | None = None) -> None:
        self._backend, self.shelf = backend, shelf
        self._warm: list[Lane] = []  # the most recently used last

    def start(self, lane: Lane, running: Sequence[Lane]) -> None:
        """Open a lane as far in as any warm or running one allows. Its last token is always left to read."""
        length, lender = self._best_offer(lane, running)
        saved, path = self.shelf.offer(lane) if self.shelf else (0, None)
        if self.shelf and path and saved > length:
            self.shelf.lend(lane, saved, path)
        if lane.is_open:
            return
        if length:
            lane.borrow(lender, length)
        else:
            lane.open(self._backend)

    def would_reuse(self, lane: Lane) -> int:
        """Any thread may ask, because a warm lane no longer changes."""
        return max(self._best_offer(lane, ())[0], self.shelf.offer(lane)[0] if self.shelf else 0)

    def _best_offer(self, lane: Lane, running: Sequence[Lane]) -> tuple[int, Lane]:
        offers = ((other.could_lend(lane), other) for other in [*self._warm, *running])
        return max(offers, key=lambda offer: offer[0], default=(0, lane))

    def keep(self, lane: Lane) -> None:
        """Take over a lane's sequence. It replaces those that it continues, also if they end in a stop."""
        if not lane.read:
            return lane.close()
        if self.shelf:
            self.shelf.keep(lane)
        lane.rest()
        for other in list(self._warm):
            shared = lane.shared_with(other)
            if shared == lane.length < other.length and not self._backend.recurrent:
                return lane.close()
            if shared >= max(min(other.length, other.prompt_length), other.length - _STOP_TOKENS):
                self._warm.remove(other)
                other.close()
        self._warm.append(lane)
        if len(self._warm) > WARM_SEQUENCES:
            self._warm.pop(0).close()
        return None

    def shrink(self, room: int) -> None:
        """Let the oldest go until the rest fit."""
        excess = sum(self._backend.cache_bytes(lane.length) for lane in self._warm) - room
        while self._warm and excess > 0:
            excess -= self._backend.cache_bytes(self._warm[0].length)
            self._warm.pop(0).close()
