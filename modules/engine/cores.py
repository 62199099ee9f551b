"""How many cores other programs leave. Threads wait for each other, so one that shares a core holds them all up."""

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
        self.forget()

    def forget(self) -> None:
        """What ran while the model was idle may be over."""
        self._free, self._since, self._taken = len(self._usable), time.monotonic(), self._taken_by_others()

    def free(self) -> int:
        if (elapsed := time.monotonic() - self._since) >= WATCH_SECONDS:
            before = self._taken
            self.forget()
            self._free -= round((self._taken - before) / elapsed)
        return self._free

    def _taken_by_others(self) -> float:
        """In seconds. Programs of low priority make way by themselves, and are not counted."""
        cores = enumerate(psutil.cpu_times(percpu=True))
        return sum(times.user + times.system for core, times in cores if core in self._usable) - time.process_time()
