"""The back end of a network on our kernels. It runs a whole batch in one pass, and may have a self-draft."""

import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, repeat
from typing import Any, Final, Literal

import numpy as np
import torch

from modules.backends.architectures.network import Network
from modules.backends.contract import Backend, BatchItem, CachePart, Logits
from modules.backends.devices import cache_budget, free_on
from modules.backends.kv_cache.paged import PagedCache, SequenceCache, recurrent_slice
from modules.core.load_options import LoadOptions
from modules.kernels.cpu.compiling import use_threads
from modules.kernels.ops import Batch
from modules.kernels.plans import HostArray, plan_recurrence

logger = logging.getLogger(__name__)

_SELF_DRAFT_BYTES: Final = 0.5625  # for each weight
_SPARE_BYTES: Final = 1e9


class TunedBackend(Backend[SequenceCache]):
    path: Literal["tuned", "general"] = "tuned"
    batches = True

    def __init__(
        self,
        network: Network[Any],
        weight_count: int,
        weight_type: str,
        options: LoadOptions,
        is_quantised: bool = False,
    ) -> None:
        self._network, self.speculates, ops = network, not options.no_speculation, network.ops
        shown = weight_type if options.weights == "exact" else options.weights
        self.description = f"tuned {network.name} forward on the {'GPU' if ops.sample else 'CPU'}, {shown} weights"
        self._threads = self._most_threads = torch.get_num_threads()
        self.prefill_chunk = ops.prefill_chunk(max(weight_count - network.idle_weights, 1))
        self.device_vocabulary_size = network.vocabulary_size if ops.sample else 0
        self.rope_switch = network.rope_switch
        has_draft = network.has_mtp or (
            not is_quantised and _wants_self_draft(weight_count, options, free_on(ops.device))
        )
        draft = network.self_draft() if has_draft else None
        self.budget = cache_budget(options, ops.device)
        self.cache = PagedCache(network, self.budget, self.prefill_chunk)
        self.context_size, self.recurrent = self.cache.context_size, self.cache.has_state
        self.verifies_branches = ops.move_token is not None and not self.recurrent
        self.warm_up()
        if draft:
            self.self_draft = twin = copy.copy(self)
            twin._network, twin.cache = draft, self.cache.for_drafting()
            twin.warm_up()
            if network.has_mtp:
                twin.prefill_chunk = 1  # each token needs the hidden state that the one before it gave
                self.description += ", drafting with its MTP layer"

    def name_caches(self, files: str) -> None:
        """Let the disk cache keep its caches, under the fingerprint of all files that they depend on."""
        ops, self.identity = self._network.ops, f"{files} {self.description}"
        if self.cache.kv:
            self.identity += f" {ops.cache_type} {ops.saved_layout}"

    def cache_bytes(self, length: int) -> int:
        return self.cache.most_bytes(length)

    def held_bytes(self, cache: SequenceCache, length: int) -> int:
        return self.cache.held_bytes(cache)

    def open(self, source: Sequence[int] = ()) -> SequenceCache:
        return self.cache.open()

    def forward(self, items: Sequence[BatchItem[SequenceCache]]) -> list[Logits]:
        network, (slices, states) = self._network, zip(*map(self.cache.reserve, items), strict=True)
        tokens = np.array([token for item in items for token in item.tokens], np.int64)
        counts = [item.logit_rows for item in items]
        ends = accumulate(len(item.tokens) for item in items)
        rows = [row for count, end in zip(counts, ends, strict=True) for row in range(end - count, end)]
        plan = network.plan(slices, tokens, counts)
        if self.recurrent:
            plan = plan._replace(recurrence=plan_recurrence(list(map(recurrent_slice, states))))
        logits = network.ops.run(network.forward, Batch(tokens, np.array(rows, np.int64), plan), self.cache.pools)
        if sample := network.ops.sample:
            logits = sample(
                logits, [each for item in items for each in item.sampling() or repeat(None, item.logit_rows)]
            )
        for item, own in zip(items, states, strict=True):
            self.cache.commit(item, own)
        return [logits[end - count : end] for count, end in zip(counts, accumulate(counts), strict=True)]

    def fork(self, cache: SequenceCache) -> SequenceCache:
        return self.cache.fork(cache)

    def rewind(self, cache: SequenceCache, length: int) -> int:
        return self.cache.rewind(cache, length)

    def rewind_point(self, cache: SequenceCache, length: int) -> int:
        return self.cache.rewind_point(cache, length)

    def keep_branch(self, cache: SequenceCache, stored_at: int, position: int) -> None:
        self.cache.keep_branch(cache, stored_at, position)

    def compact(self, cache: SequenceCache) -> None:
        cache.snapshots.compact()

    def free(self, cache: SequenceCache) -> None:
        self.cache.rewind(cache, 0)

    def parts(self, length: int) -> Iterator[CachePart]:
        return self.cache.parts(length)

    def export(self, cache: SequenceCache, part: CachePart) -> list[HostArray]:
        return self.cache.export(cache, part)

    def restore(self, cache: SequenceCache, length: int, read: Callable[[CachePart], list[HostArray]]) -> None:
        self.cache.restore(cache, length, read)

    def become_draft(self) -> None:
        self._network, self.cache, self.self_draft = self._network.with_draft_head(), self.cache.for_drafting(), None
        self.warm_up()

    def limit_threads(self, free_cores: int) -> None:
        """Use a thread for each free core, but at least half of them, so that a busy machine still gives a share."""
        threads = min(max(free_cores, -(-self._most_threads // 2)), self._most_threads)
        if threads != self._threads:
            self._threads = use_threads(threads)


def _wants_self_draft(weight_count: int, options: LoadOptions, free: int) -> bool:
    if options.no_speculation or options.draft_model or options.weights != "exact":
        return False
    if free < 2 * weight_count * _SELF_DRAFT_BYTES + _SPARE_BYTES:  # the cache needs room too
        logger.info("Memory is too short for a 4-bit self-draft, so speculation uses only prompt lookup.")
        return False
    return True


def wants_mtp(options: LoadOptions) -> bool:
    return not options.no_speculation and not options.draft_model
