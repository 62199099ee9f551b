"""How much memory the caches of all sequences may take together."""

import torch

from modules.backends.contract import LoadOptions
from modules.memory import free_memory

__all__ = ["cache_budget", "free_memory"]


def cache_budget(options: LoadOptions, on_cuda: bool = False) -> int:
    """Call once the weights are loaded. The other half is for activations and for other programs."""
    if options.cache_size:
        return int(options.cache_size * 1e9)
    return int(torch.cuda.mem_get_info()[0] if on_cuda else free_memory()) // 2
