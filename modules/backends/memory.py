"""How much memory is free, and how much of it the caches of all sequences may take together."""

from contextlib import suppress
from pathlib import Path
from typing import Final

import psutil
import torch

from modules.backends.contract import LoadOptions

_CONTAINER_LIMIT: Final = Path("/sys/fs/cgroup/memory.max")


def free_memory() -> int:
    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError):
        return min(free, int(_CONTAINER_LIMIT.read_text()) - int(psutil.Process().memory_info().rss))
    return free


def cache_budget(options: LoadOptions, on_cuda: bool = False) -> int:
    """Call once the weights are loaded. The other half is for activations and for other programs."""
    if options.cache_size:
        return int(options.cache_size * 1e9)
    return int(torch.cuda.mem_get_info()[0] if on_cuda else free_memory()) // 2
