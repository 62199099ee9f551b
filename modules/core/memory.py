"""How much memory there is, whether a model fits in it, and giving it back. None of this imports torch."""

import ctypes
import gc
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, Final, NamedTuple

import psutil

from modules.errors import InputError

_M_TOP_PAD, _M_MMAP_THRESHOLD = -2, -3  # from malloc.h
_HEAP: Final = 64 << 20
_CONTAINER_LIMIT: Final = Path("/sys/fs/cgroup/memory.max")


class Usage(NamedTuple):
    """Amounts of memory, in bytes."""

    ours: int
    free: int
    total: int


def free_memory() -> int:
    return main_memory().free


def main_memory() -> Usage:
    system, ours = psutil.virtual_memory(), int(psutil.Process().memory_info().rss)
    limit = int(system.total)
    with suppress(OSError, ValueError):
        limit = min(limit, int(_CONTAINER_LIMIT.read_text()))
    return Usage(ours, min(int(system.available), limit - ours), limit)


def gpu_is_in_use() -> bool:
    return bool((cuda := _cuda()) and cuda.is_initialized())


def gpu_memory() -> Usage | None:
    """Return the memory of all CUDA devices together. None unless torch is already imported and sees one."""
    if (cuda := _cuda()) is None or not cuda.is_available():
        return None
    devices = [(cuda.memory_reserved(index), *cuda.mem_get_info(index)) for index in range(cuda.device_count())]
    return Usage(*map(sum, zip(*devices, strict=True)))


def room_for_weights(on_cpu: bool) -> int:
    """Return the bytes that weights may take.

    What does not fit a GPU is kept in main memory. macOS makes room by compressing, so there all of it counts.
    """
    main, gpu = main_memory(), None if on_cpu else gpu_memory()
    return (main.total if sys.platform == "darwin" else main.free) + (gpu.free if gpu else 0)


def keep_freed_memory() -> None:
    """Have malloc reuse a layer's activations, for which page faults could otherwise take a third of a prefill.

    glibc unmaps a thread's newest heap whenever it is empty, unless the padding is as large as a heap.
    """
    with suppress(AttributeError, OSError, TypeError):  # only glibc has this
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TOP_PAD, _HEAP)
        mallopt(_M_MMAP_THRESHOLD, _HEAP // 2)  # the most that it would grow to by itself, which the padding stops


def give_back() -> None:
    """Return freed memory to the system. The allocators would keep it in pieces that the next model cannot use."""
    gc.collect()
    if gpu_is_in_use():
        _cuda().empty_cache()
    with suppress(AttributeError, OSError, TypeError):  # only glibc has this
        ctypes.CDLL(None).malloc_trim(0)


def amount(size: float) -> str:
    return (
        f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.0f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"
    )


def parse_amount(text: str | float) -> int:
    """Parse an amount of memory into bytes. A bare number counts GiB."""
    found = re.fullmatch(r"\s*(\d+\.?\d*)\s*([KMG]I?B)?\s*", str(text).upper())
    if not found:
        raise InputError(f"{text!r} is not an amount of memory, such as 10 (GiB) or 3500MiB.")
    unit = found[2] or "GIB"
    return int(float(found[1]) * (1024 if "I" in unit else 1000) ** ("KMG".index(unit[0]) + 1))


def _cuda() -> Any:
    return getattr(sys.modules.get("torch"), "cuda", None)
