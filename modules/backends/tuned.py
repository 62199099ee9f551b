"""What the back ends of tuned forwards have in common: a batch in one pass, and a 4-bit copy that guesses."""

import copy
import logging
from abc import abstractmethod
from collections.abc import Sequence
from itertools import accumulate, repeat
from typing import Any, Final, Generic, TypeVar

import numpy as np
import torch

from modules.backends.architectures.network import Network
from modules.backends.contract import Backend, Feed, Logits
from modules.backends.devices import cache_budget, free_on
from modules.core.load_options import LoadOptions
from modules.kernels.cpu.compiling import use_threads
from modules.kernels.ops import Batch

logger = logging.getLogger(__name__)

CACHE_FULL: Final = "The cache is full. Use fewer beams or a shorter text, or raise --cache-size."
_ROUGH_BYTES: Final = 0.5625  # a weight
_SPARE_BYTES: Final = 1e9

_N = TypeVar("_N", bound=Network)


class TunedBackend(Backend, Generic[_N]):
    path, batches = "tuned", True
    _pool: Any

    def __init__(self, network: _N, weights: int, weight_type: str, options: LoadOptions) -> None:
        self._network, self.speculates = network, not options.no_speculation
        device, place = network.ops.device, "GPU" if network.ops.sample else "CPU"
        shown = weight_type if options.weights == "exact" else options.weights
        self.description = f"tuned {network.name} forward on the {place}, {shown} weights"
        self._threads = self._most_threads = torch.get_num_threads()
        self.chunk = network.ops.chunk(weights)
        self.draws_among = network.vocabulary_size if network.ops.sample else 0
        rough = network.rough() if _wants_rough_copy(weights, options, free_on(device)) else None
        self.budget = cache_budget(options, device)
        self._make_pool()
        self.warm_up()
        if rough:
            self.rough = twin = copy.copy(self)
            twin._network = rough
            twin.warm_up()

    def keep_to(self, cores: int) -> None:
        """Never fewer than half, so that a machine full of other work still gives the model a share."""
        if (threads := min(max(cores, -(-self._most_threads // 2)), self._most_threads)) != self._threads:
            self._threads = use_threads(threads)

    @abstractmethod
    def _make_pool(self) -> None: ...

    def _compute(self, feeds: Sequence[Feed], places: Sequence[Any]) -> list[Logits]:
        ends = accumulate(len(feed.tokens) for feed in feeds)
        wanted = [row for feed, end in zip(feeds, ends, strict=True) for row in range(end - feed.logits, end)]
        tokens = [token for feed in feeds for token in feed.tokens]
        network = self._network
        batch = Batch(np.array(tokens, np.int64), np.array(wanted, np.int64), network.plan(places))
        logits = network.ops.run(network.forward, batch, self._pool)
        if sample := network.ops.sample:
            logits = sample(logits, [draw for feed in feeds for draw in feed.draws or repeat(None, feed.logits)])
        ends = accumulate(feed.logits for feed in feeds)
        return [logits[end - feed.logits : end] for feed, end in zip(feeds, ends, strict=True)]


def _wants_rough_copy(weights: int, options: LoadOptions, free: int) -> bool:
    if options.no_speculation or options.draft_model or options.weights != "exact":
        return False
    if free < 2 * weights * _ROUGH_BYTES + _SPARE_BYTES:  # the cache needs room too
        logger.info("Memory is too short for a 4-bit copy of the model, so only repeats are guessed.")
        return False
    return True
