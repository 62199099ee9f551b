"""What the benchmarks share: tables, servers, and sides that take turns in their own processes."""

import json
import multiprocessing
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from statistics import median_low
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from modules.core.paths import SHIPPED

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")} | {
    "SmolLM3-3B": "HuggingFaceTB/SmolLM3-3B",
    "Granite-MoE": "ibm-granite/granite-3.1-1b-a400m-instruct",
}


def peak_memory() -> int:
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def print_row(cells: Iterable[object]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells: str) -> None:
    print_row(cells)
    print_row(["---"] * len(cells))


def median_ratio(rounds: Iterable[tuple[float, float]]) -> str:
    """Format the median ratio. A machine's speed drifts, so ours is compared with the peer's of the same round."""
    _, ours, theirs = median_low((ours / theirs, ours, theirs) for ours, theirs in rounds)
    return f"{ours:.1f} / {theirs:.1f} = {ours / theirs:.2f}×"


class Side:
    """An object in a process of its own, so that its memory and its threads are its own."""

    def __init__(self, make: Callable[..., Any], *arguments: object) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._recipe = (make, arguments)

    def call(self, method: str, *arguments: object) -> Any:
        return self._process.submit(_call, self._recipe, method, arguments).result()

    def peak_memory(self) -> int:
        return self._process.submit(peak_memory).result()

    def close(self) -> None:
        self._process.shutdown()


@cache
def _make(make: Callable[..., Any], arguments: tuple[object, ...]) -> Any:
    return make(*arguments)


def _call(recipe: tuple[Any, ...], method: str, arguments: tuple[object, ...]) -> Any:
    return getattr(_make(*recipe), method)(*arguments)


@contextmanager
def server(model: str, preset: dict[str, Any], *more: str) -> Iterator[str]:
    """Start a real server and yield its URL. Its page starts on the preset."""
    with TemporaryDirectory() as folder:
        (Path(folder) / "presets").mkdir()
        (Path(folder) / "presets" / "Balanced.json").write_text(json.dumps(preset))
        flags = ["--cpu", "--model", model, "--listen-port", "0", "--user-data-dir", folder, *more]
        start = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, SHIPPED / "server.py", *flags], stderr=subprocess.PIPE, text=True
        ) as run:
            try:
                log = iter(run.stderr or ())
                url = next(match[0] for line in log if (match := re.search(r"http://\S+", line)))
                up = time.perf_counter() - start
                next(line for line in log if "is ready" in line)
                print(f"Up after {up:.1f} s, and the model is ready after {time.perf_counter() - start:.1f} s.\n")
                yield url
            finally:
                run.terminate()


def server_peaks() -> list[int]:
    """Return the most memory that each of our running servers has had, oldest first. Linux only."""
    ours = [child for child in psutil.Process().children() if str(SHIPPED / "server.py") in child.cmdline()]
    statuses = (Path(f"/proc/{child.pid}/status").read_text() for child in sorted(ours, key=psutil.Process.create_time))
    return [1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) for status in statuses]
