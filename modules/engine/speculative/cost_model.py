"""What speculation has measured here, on this model: how long passes take, and how often guesses are right."""

from collections import deque
from itertools import accumulate
from math import log2
from typing import Final

import numpy as np

_SURPRISE: Final = 1.1  # how far above the trend one time alone is believed
_HOPE: Final = 0.05  # what a row more is taken to cost, until that is measured


class Costs:
    """Seconds of a pass, by its rows and roughly by the tokens that they attend to.

    The last `kept` times count, for `lifetime` passes. Then they are measured again, as the load changes.
    """

    def __init__(self, kept: int, lifetime: int) -> None:
        self._kept, self._lifetime = kept, lifetime
        self._times: dict[int, dict[int, deque[tuple[int, float]]]] = {}

    def record(self, now: int, context: int, rows: int, seconds: float) -> None:
        self._times.setdefault(_band(context), {}).setdefault(rows, deque(maxlen=self._kept)).append((now, seconds))

    def curve(self, now: int, context: int) -> "Curve":
        """A busy moment only ever adds time, and must not scare it off measuring again."""
        curve = Curve({})
        for rows, times in sorted(self._times.get(_band(context), {}).items()):
            if fresh := [time for at, time in times if at > now - self._lifetime]:
                is_unconfirmed = curve.known and len(fresh) == 1
                curve.known[rows] = min(*fresh, _SURPRISE * curve(rows)) if is_unconfirmed else min(fresh)
        # More rows are never faster. A bump from a busy moment would keep it from guessing past that many.
        floors = list(accumulate(reversed(curve.known.values()), min))
        return Curve(dict(zip(curve.known, reversed(floors), strict=True)))


class Curve:
    def __init__(self, known: dict[int, float]) -> None:
        self.known = known

    def __call__(self, rows: int) -> float:
        """Beyond what is known it is hopeful, so that it gets tried."""
        counts, times = list(self.known), list(self.known.values())
        if not counts or rows < counts[0]:
            return times[0] * rows / counts[0] if counts else 0.0
        if rows <= counts[-1]:
            return self.known.get(rows) or float(np.interp(rows, counts, times))
        slope = (times[-1] - times[0]) / (counts[-1] - counts[0]) if len(counts) > 1 else _HOPE * times[0] / counts[0]
        return times[-1] + max(slope, 0) * (rows - counts[-1])


class Chance:
    """How often something came true lately. It drifts back to what was first expected, and so is tried again."""

    def __init__(self, expected: float, memory: int) -> None:
        self._expected, self._fade = expected, 1 - 1 / memory
        self._hits = self._tries = 0.0
        self._at = 0

    def at(self, now: int) -> float:
        weight = self._fade ** (now - self._at)
        return (self._hits * weight + 4 * self._expected) / (self._tries * weight + 4)

    def record(self, now: int, hit: bool) -> None:
        weight, self._at = self._fade ** (now - self._at), now
        self._hits, self._tries = self._hits * weight + hit, self._tries * weight + 1


def _band(context: int) -> int:
    return round(3 * log2(context + 1024))
