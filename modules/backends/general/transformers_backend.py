"""Any architecture through transformers' own modelling code and its own cache. Sequences take turns."""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Final

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from modules.backends.contract import Backend, BatchItem, Logits
from modules.backends.devices import CPU, cache_budget
from modules.backends.general.checks import PROBE, error, tolerance
from modules.backends.general.transformers_network import context_size
from modules.backends.kv_cache.snapshots import SnapshotLimits, Snapshots, split_at_snapshots
from modules.core.load_options import LoadOptions

_CACHE_NAMES: Final = ("cache", "past_key_values", "cache_params", "state")
_ATTENTION_LAYERS: Final = (DynamicLayer, DynamicSlidingWindowLayer)


@dataclass
class _SequenceCache:
    source: Sequence[int]
    encoded: Any = None
    past: Any = None
    """transformers' own cache object."""
    tokens: list[int] = field(default_factory=list)
    cached: int = 0
    snapshots: Snapshots[Any] = field(default_factory=lambda: Snapshots(None))
    """Copies of `past`, without the keys and values of full attention, which can be cropped."""


class TransformersBackend(Backend[_SequenceCache]):
    """The back end that runs a transformers model with its own cache."""

    def __init__(self, network: Any, description: str, options: LoadOptions, is_rounded: bool = False) -> None:
        self._network, self._device = network, CPU if network.device.type == "meta" else network.device  # if offloaded
        self.description, self.budget = description, cache_budget(options, self._device)
        self.prefill_chunk = 256 if self._device.type == "cpu" else 2048
        self._parameters = inspect.signature(network.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._parameters), None)
        config = network.config.get_text_config()
        self.context_size = None if self._cache_name == "state" else context_size(config)
        if network.config.is_encoder_decoder:
            starts = (network.generation_config.decoder_start_token_id, network.generation_config.forced_bos_token_id)
            self.decoder_start = tuple(token for token in starts if token is not None)
        rope = getattr(config, "rope_parameters", None) or {}
        self.rope_switch = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else 0
        self._prefills_in_chunks = True
        self._limits: SnapshotLimits | None = None
        self.forward([BatchItem(probe := self.open([10]), PROBE[:4], logit_rows=1)])
        kinds = {type(layer) for layer in _layers(probe.past)}
        self._measure(probe.past)
        is_attention = bool(kinds) and kinds <= set(_ATTENTION_LAYERS)
        self._prefills_in_chunks = is_attention or self._chunked_prefill_matches(probe, is_rounded)
        if self._prefills_in_chunks and probe.past is not None and kinds != {DynamicLayer}:
            self._limits = SnapshotLimits.within(self.budget, self._snapshot_bytes)
        # In 16 bits, tokens that are verified in one pass round differently enough to change a seeded reply.
        exact = kinds == {DynamicLayer} and network.dtype == torch.float32 and not self.rope_switch
        self.speculates = exact and not options.no_speculation

    def cache_bytes(self, length: int) -> int:
        snapshots = min(self._limits.boundaries, length // 32) if self._limits else 0
        return length * self._token_bytes + (1 + snapshots) * self._snapshot_bytes

    def open(self, source: Sequence[int] = ()) -> _SequenceCache:
        return _SequenceCache(source)

    def forward(self, items: Sequence[BatchItem[_SequenceCache]]) -> list[Logits]:
        with torch.inference_mode():
            return list(map(self._run, items))

    def fork(self, cache: _SequenceCache) -> _SequenceCache:
        return replace(cache, past=_copy(cache.past), tokens=list(cache.tokens), snapshots=cache.snapshots.fork())

    def rewind(self, cache: _SequenceCache, length: int) -> int:
        length = self.rewind_point(cache, length)
        if length < cache.cached:
            if length and self._crops(cache, length):
                cache.past.crop(length - cache.cached)
            else:
                cache.past = _with_keys(cache.snapshots.all[length], cache.past, length)
            cache.cached = length
        cache.snapshots.rewind(length)
        del cache.tokens[length:]
        return length

    def rewind_point(self, cache: _SequenceCache, length: int) -> int:
        return length if length >= cache.cached or self._crops(cache, length) else cache.snapshots.rewind_point(length)

    def free(self, cache: _SequenceCache) -> None:
        cache.past = cache.encoded = None
        cache.snapshots.rewind(0)

    def _crops(self, cache: _SequenceCache, length: int) -> bool:
        layers = _layers(cache.past)
        return bool(layers) and all(map(_holds_everything, layers)) and not length <= self.rope_switch < cache.cached

    def _measure(self, past: Any) -> None:
        """Find a sequence's bytes for each token, and those that do not grow, from the cache of a few tokens."""
        self._token_bytes = self._snapshot_bytes = 0
        for layer in _layers(past) or [past]:
            held = [each for each in tree_leaves(getattr(layer, "__dict__", layer)) if isinstance(each, torch.Tensor)]
            grows = [
                each for each in held if each is getattr(layer, "keys", None) or each is getattr(layer, "values", None)
            ]
            token_bytes = sum(each.nbytes // each.shape[-2] for each in grows if each.ndim > 1)
            window = getattr(layer, "sliding_window", None) or 0
            self._token_bytes += 0 if window else token_bytes
            self._snapshot_bytes += (
                window * token_bytes + sum(each.nbytes for each in held) - sum(each.nbytes for each in grows)
            )

    def _run(self, item: BatchItem[_SequenceCache]) -> Logits:
        cache = item.cache
        if not self._limits or self.rope_switch:
            return self._forward(item)
        rows = []
        for part in split_at_snapshots(item, cache.cached):
            if cache.cached in item.snapshots or cache.snapshots.is_due(cache.cached):
                cache.snapshots.record({cache.cached: _copy(cache.past, with_keys=False)}, item.snapshots, self._limits)
                cache.snapshots.forget_before(cache.cached + 1)
            rows.append(self._forward(part))
        return np.concatenate(rows)

    def _forward(self, item: BatchItem[_SequenceCache]) -> Logits:
        cache, count = item.cache, item.logit_rows
        cache.tokens += item.tokens
        is_short_of_switch = (
            item.long_rope and len(cache.tokens) <= self.rope_switch
        )  # it would turn them as a short one's
        if not count and (is_short_of_switch or not self._prefills_in_chunks):
            return np.empty((0, 0), np.float32)
        crosses_switch = cache.cached <= self.rope_switch < len(cache.tokens)
        if crosses_switch or (not self._prefills_in_chunks and len(cache.tokens) > cache.cached + 1):
            cache.past, cache.cached = None, 0
        output = self._network(**self._arguments(cache, count))
        cache.past = next((output[name] for name in _CACHE_NAMES if name in output), None)
        cache.cached = 0 if cache.past is None else len(cache.tokens)
        rows: Logits = output.logits[0, output.logits.shape[1] - count :].float().cpu().numpy()
        return rows

    def _arguments(self, cache: _SequenceCache, count: int) -> dict[str, Any]:
        new_tokens = torch.tensor([cache.tokens[cache.cached :]], device=self._device)
        arguments: dict[str, Any] = {"input_ids": new_tokens}
        if self.decoder_start:
            if cache.encoded is None:
                cache.encoded = self._network.get_encoder()(torch.tensor([cache.source], device=self._device))
            arguments = {"decoder_input_ids": new_tokens, "encoder_outputs": cache.encoded}
        if self._cache_name:
            arguments |= {self._cache_name: cache.past, "use_cache": True}
        if "logits_to_keep" in self._parameters:
            arguments["logits_to_keep"] = max(count, 1)  # 0 would mean all
        return arguments

    def _chunked_prefill_matches(self, half_cached: _SequenceCache, is_rounded: bool) -> bool:
        """Whether two chunks give the logits of one. Mamba's layers forget their state when they get several tokens."""
        whole, parts = self.forward([BatchItem(self.open([10]), PROBE[:6], 2), BatchItem(half_cached, PROBE[4:6], 2)])
        return error(parts, whole) < tolerance(self._network, is_rounded)


def _copy(past: Any, with_keys: bool = True) -> Any:
    """Copy a cache. Attention layers replace their tensors and never write in them, so the copy shares those."""
    shared = {
        id(tensor): tensor if with_keys or type(layer) is not DynamicLayer else torch.empty(0)
        for layer in _layers(past)
        if type(layer) in _ATTENTION_LAYERS
        for tensor in (layer.keys, layer.values)
        if tensor is not None
    }
    with torch.inference_mode():
        return copy.deepcopy(past, shared)


def _with_keys(snapshot: Any, later: Any, length: int) -> Any:
    """Return the cache of a snapshot, with the keys and values of full attention from a later one."""
    past = _copy(snapshot)
    for layer, source in zip(_layers(past), _layers(later), strict=False):
        if type(layer) is DynamicLayer and source.keys is not None:
            layer.keys, layer.values = source.keys[..., :length, :], source.values[..., :length, :]
    return past


def _layers(cache: Any) -> list[Any]:
    return list(getattr(getattr(cache, "self_attention_cache", cache), "layers", []))


def _holds_everything(layer: Any) -> bool:
    if type(layer) is DynamicSlidingWindowLayer:
        return bool(layer.get_seq_length() < layer.sliding_window)
    return type(layer) is DynamicLayer
