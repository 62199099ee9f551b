"""How far a download or a load has got."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil
from typing import Final

_TICK_SECONDS: Final = 0.1


@dataclass(frozen=True)
class Progress:
    """A stage of getting a model ready: "downloading", with bytes, or "loading"."""

    stage: str
    done: int = 0
    total: int = 0
    source: str = ""
    """The Hub id or link that is being downloaded."""
    retry_in: int = 0
    """The seconds until a busy server is asked again."""

    def __str__(self) -> str:
        if self.retry_in:
            return f"{self.stage}: the server is busy, and is asked again in {self.retry_in} s"
        return (
            f"{self.stage}, {self.done / 1e6:,.0f} of {self.total / 1e6:,.0f} MB" if self.total >= 1e6 else self.stage
        )


Report = Callable[[Progress], None]
"""A callback for progress. It may raise, to cancel."""


class ProgressTracker:
    """The progress of one download. It also reports while it waits, so that a wait can be cancelled."""

    def __init__(self, source: str, report: Report) -> None:
        self._report, self._latest = report, Progress("downloading", source=source)

    def advance(self, done: int, total: int) -> None:
        self._latest = replace(self._latest, done=done, total=total)
        self._report(self._latest)

    def tick(self) -> None:
        self._report(self._latest)
        time.sleep(_TICK_SECONDS)

    def wait_to_retry(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self._report(replace(self._latest, retry_in=ceil(left)))
            time.sleep(min(left, _TICK_SECONDS))
        self._report(self._latest)
