"""Count the cores that other programs leave free. A thread that shares its core stalls all others at each barrier."""

import time
from typing import Final

import psutil

WATCH_SECONDS: Final = 0.25  # systems count processor time in hundredths of a second


class Cores:
    def __init__(self) -> None:
        process = psutil.Process()
        self._usable = set(
            process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(psutil.cpu_count() or 1)
        )
        self.reset()

    def reset(self) -> None:
        """Start a new measurement, and assume until it ends that all cores are free."""
        self._free, self._since, self._taken = len(self._usable), time.monotonic(), self._taken_by_others()

    def free(self) -> int:
        if (elapsed := time.monotonic() - self._since) >= WATCH_SECONDS:
            before = self._taken
            self.reset()
            self._free -= round((self._taken - before) / elapsed)
        return self._free

    def _taken_by_others(self) -> float:
        """Return other programs' processor seconds on our cores. Low-priority ones yield anyway, and do not count."""
        cores = enumerate(psutil.cpu_times(percpu=True))
        return sum(times.user + times.system for core, times in cores if core in self._usable) - time.process_time()
