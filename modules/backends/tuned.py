"""The base of the tuned back ends, which run a whole batch in one pass and may have a self-draft."""

import copy
import logging
from abc import abstractmethod
from collections.abc import Sequence
from itertools import accumulate, repeat
from typing import Any, Final, Generic, TypeVar

import numpy as np
import torch

from modules.backends.architectures.network import Network
from modules.backends.contract import Backend, BatchItem, Cache, Logits
from modules.backends.devices import cache_budget, free_on
from modules.core.load_options import LoadOptions
from modules.kernels.cpu.compiling import use_threads
from modules.kernels.ops import Batch
from modules.kernels.plans import DeviceArray

logger = logging.getLogger(__name__)

CACHE_FULL: Final = "The cache is full. Use fewer beams or a shorter text, or raise --cache-size."
_SELF_DRAFT_BYTES: Final = 0.5625  # for each weight
_SPARE_BYTES: Final = 1e9

_Network = TypeVar("_Network", bound=Network[Any])


class TunedBackend(Backend[Cache], Generic[_Network, Cache]):
    """Runs a tuned forward. A subclass in `kv_cache/` manages its pool."""

    path, batches = "tuned", True

    def __init__(
        self, network: _Network, weight_count: int, weight_type: str, options: LoadOptions, is_quantised: bool = False
    ) -> None:
        self._network, self.speculates = network, not options.no_speculation
        device, place = network.ops.device, "GPU" if network.ops.sample else "CPU"
        shown = weight_type if options.weights == "exact" else options.weights
        self.description = f"tuned {network.name} forward on the {place}, {shown} weights"
        self._threads = self._most_threads = torch.get_num_threads()
        self.prefill_chunk = network.ops.prefill_chunk(weight_count - network.idle_weights)
        self.device_vocabulary_size = network.vocabulary_size if network.ops.sample else 0
        wants_self_draft = not is_quantised and _wants_self_draft(weight_count, options, free_on(device))
        quantised = network.self_draft() if wants_self_draft else None
        self.budget = cache_budget(options, device)
        self._allocate_cache()
        self.warm_up()
        if quantised:
            self.self_draft = twin = copy.copy(self)
            twin._network = quantised
            twin.warm_up()

    def become_draft(self) -> None:
        self._network = self._network.with_draft_head()
        self.warm_up()

    def limit_threads(self, free_cores: int) -> None:
        """Use a thread for each free core, but at least half of them, so that a busy machine still gives a share."""
        threads = min(max(free_cores, -(-self._most_threads // 2)), self._most_threads)
        if threads != self._threads:
            self._threads = use_threads(threads)

    @abstractmethod
    def _allocate_cache(self) -> None: ...

    def _run(self, items: Sequence[BatchItem[Any]], plan: object, pool: DeviceArray) -> list[Logits]:
        """Run one pass, and return each item's rows of logits, or its sampled tokens."""
        ends = accumulate(len(item.tokens) for item in items)
        rows = [row for item, end in zip(items, ends, strict=True) for row in range(end - item.logit_rows, end)]
        tokens = [token for item in items for token in item.tokens]
        network = self._network
        batch = Batch(tokens=np.array(tokens, np.int64), logit_rows=np.array(rows, np.int64), plan=plan)
        logits = network.ops.run(network.forward, batch, pool)
        if sample := network.ops.sample:
            params = [each for item in items for each in item.sampling() or repeat(None, item.logit_rows)]
            logits = sample(logits, params)
        ends = accumulate(item.logit_rows for item in items)
        return [logits[end - item.logit_rows : end] for item, end in zip(items, ends, strict=True)]


def _wants_self_draft(weight_count: int, options: LoadOptions, free: int) -> bool:
    if options.no_speculation or options.draft_model or options.weights != "exact":
        return False
    if free < 2 * weight_count * _SELF_DRAFT_BYTES + _SPARE_BYTES:  # the cache needs room too
        logger.info("Memory is too short for a 4-bit self-draft, so speculation uses only prompt lookup.")
        return False
    return True
