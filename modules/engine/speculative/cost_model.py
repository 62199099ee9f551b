"""Speculation's cost model: the latency of passes and the acceptance rate of draft tokens, measured as it runs."""

from bisect import bisect
from collections import deque
from itertools import accumulate
from math import log2
from typing import Final

_OUTLIER_CAP: Final = 1.1  # a single measurement counts as at most this times the trend
_ASSUMED_ROW_COST: Final = 0.05  # of one more row, as a share of the first, until it is measured
_FEW_ROWS: Final = 8  # up to here, each size of pass is common enough to be judged by its own measurements


class LatencyCurve:
    """The seconds that a pass takes, by its number of rows."""

    def __init__(self, measured: dict[int, float]) -> None:
        self.measured = measured
        """By rows, in ascending order."""

    def __call__(self, rows: int) -> float:
        """Estimate a pass. Beyond the measured sizes it is optimistic, so that those get tried."""
        if rows in self.measured:
            return self.measured[rows]
        counts, times = list(self.measured), list(self.measured.values())
        if not counts or rows < counts[0]:
            return times[0] * rows / counts[0] if counts else 0.0
        if (above := bisect(counts, rows)) < len(counts):
            share = (rows - counts[above - 1]) / (counts[above] - counts[above - 1])
            return times[above - 1] + share * (times[above] - times[above - 1])
        if len(counts) > 1:
            slope = (times[-1] - times[0]) / (counts[-1] - counts[0])
        else:
            slope = _ASSUMED_ROW_COST * times[0] / counts[0]
        return times[-1] + max(slope, 0) * (rows - counts[-1])

    def next_row(self, rows: int, runs_on: bool = False) -> float:
        """Estimate one more row. In a large pass that is less than the noise, so there it is an average over many.

        A draft that likely `runs_on` for many rows also looks past a size that is slow.
        """
        here, near, far = self(rows), 1 if rows < _FEW_ROWS else rows // 2, 2 * max(rows, _FEW_ROWS)
        cost = (self(rows + near) - here) / near
        return min(cost, (self(rows + far) - here) / far) if runs_on else cost


class LatencyModel:
    """The measured latencies of passes, by their rows and by a bucket of their context length.

    The last `kept` measurements count, for `lifetime` passes. Then they are taken again, as the machine's load changes.
    """

    def __init__(self, kept: int, lifetime: int) -> None:
        self._kept, self._lifetime = kept, lifetime
        self._times: dict[int, dict[int, deque[tuple[int, float]]]] = {}

    def record(self, now: int, context: int, rows: int, seconds: float) -> None:
        self._times.setdefault(_bucket(context), {}).setdefault(rows, deque(maxlen=self._kept)).append((now, seconds))

    def curve(self, now: int, context: int) -> LatencyCurve:
        """Return the curve for a context. It uses the lowest recent latency, because contention only raises it."""
        curve, oldest = LatencyCurve({}), now - self._lifetime
        sizes = sorted(self._times.get(_bucket(context), {}).items())
        recent = [(rows, [time for at, time in times if at > oldest]) for rows, times in sizes if times[-1][0] > oldest]
        for rows, fresh in recent:
            # A large pass seldom comes twice in one size, so any larger one confirms it.
            is_unconfirmed = curve.measured and len(fresh) == 1 and (rows <= _FEW_ROWS or rows == recent[-1][0])
            curve.measured[rows] = min(*fresh, _OUTLIER_CAP * curve(rows)) if is_unconfirmed else min(fresh)
        # Make it monotonic, because a spike at one size would stop every draft there.
        floors = list(accumulate(reversed(curve.measured.values()), min))
        return LatencyCurve(dict(zip(curve.measured, reversed(floors), strict=True)))


class AcceptanceRate:
    """A moving average of how often draft tokens are accepted. It decays to its prior, so a bad drafter is retried."""

    def __init__(self, prior: float, memory: int) -> None:
        self._prior, self._decay = prior, 1 - 1 / memory
        self._accepted = self._proposed = 0.0
        self._at = 0

    def at(self, now: int) -> float:
        weight = self._decay ** (now - self._at)
        return (self._accepted * weight + 4 * self._prior) / (self._proposed * weight + 4)

    def record(self, now: int, accepted: bool) -> None:
        weight, self._at = self._decay ** (now - self._at), now
        self._accepted, self._proposed = self._accepted * weight + accepted, self._proposed * weight + 1


def _bucket(context: int) -> int:
    return round(3 * log2(context + 1024))
