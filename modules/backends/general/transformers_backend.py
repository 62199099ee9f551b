"""The general path: any architecture through transformers' own modelling code, with one cache a sequence."""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Final

import numpy as np
import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from modules.backends.contract import Backend, BatchItem, Logits
from modules.backends.devices import CPU, cache_budget
from modules.backends.general.transformers_network import load_network
from modules.backends.packer import Packer
from modules.core.load_options import LoadOptions
from modules.kernels.plans import HostArray
from modules.weights.safetensors_reader import Weights

_CACHE_NAMES: Final = ("cache", "past_key_values", "cache_params", "state")
_ATTENTION_LAYERS: Final = (DynamicLayer, DynamicSlidingWindowLayer)
_PROBE: Final = range(10, 18)
_CONTEXT_NAMES: Final = ("max_position_embeddings", "max_seq_len", "seq_length")


@dataclass
class _SequenceCache:
    source: Sequence[int]
    encoded: Any = None
    past: Any = None
    """transformers' own cache object."""
    tokens: list[int] = field(default_factory=list)
    cached: int = 0


class TransformersBackend(Backend[_SequenceCache]):
    """The back end that runs a transformers model."""

    def __init__(self, network: Any, description: str, options: LoadOptions) -> None:
        self._network, self._device = network, CPU if network.device.type == "meta" else network.device  # if offloaded
        self.description, self.budget = description, cache_budget(options, self._device)
        self.prefill_chunk = 256 if self._device.type == "cpu" else 2048
        self._parameters = inspect.signature(network.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._parameters), None)
        config = network.config.get_text_config()
        sizes = (getattr(config, name, None) for name in _CONTEXT_NAMES)
        self.context_size = None if self._cache_name == "state" else next((n for n in sizes if n and n > 0), None)
        self._token_bytes = 0 if self._cache_name in ("state", "cache_params") else _token_bytes(config, network.dtype)
        if network.config.is_encoder_decoder:
            starts = (network.generation_config.decoder_start_token_id, network.generation_config.forced_bos_token_id)
            self.decoder_start = tuple(token for token in starts if token is not None)
        rope = getattr(config, "rope_parameters", None) or {}
        # Past this length LongRoPE rotates every position differently, the cached ones too.
        self._rope_switch = rope.get("rope_type") == "longrope" and rope["original_max_position_embeddings"]
        self._prefills_in_chunks = True
        probe = self.open([10])
        self.forward([BatchItem(probe, _PROBE[:4], logit_rows=1)])
        kinds = {type(layer) for layer in _layers(probe.past)}
        self._prefills_in_chunks = (bool(kinds) and kinds <= set(_ATTENTION_LAYERS)) or self._chunked_prefill_matches(
            probe
        )
        # In 16 bits, tokens that are verified in one pass round differently enough to change a seeded reply.
        exact = kinds == {DynamicLayer} and network.dtype == torch.float32 and not self._rope_switch
        self.speculates = exact and not options.no_speculation

    def cache_bytes(self, length: int) -> int:
        return length * self._token_bytes

    def open(self, source: Sequence[int] = ()) -> _SequenceCache:
        return _SequenceCache(source)

    def forward(self, items: Sequence[BatchItem[_SequenceCache]]) -> list[Logits]:
        with torch.inference_mode():
            return [self._forward(item.cache, item.tokens, item.logit_rows) for item in items]

    def fork(self, cache: _SequenceCache) -> _SequenceCache:
        # Attention layers replace their tensors and never write in them, so a fork shares those.
        layers = [layer for layer in _layers(cache.past) if type(layer) in _ATTENTION_LAYERS]
        shared = {id(tensor): tensor for layer in layers for tensor in (layer.keys, layer.values)}
        with torch.inference_mode():
            return replace(cache, past=copy.deepcopy(cache.past, shared), tokens=list(cache.tokens))

    def rewind(self, cache: _SequenceCache, length: int) -> int:
        length = self.rewind_point(cache, length)
        if length < cache.cached:
            if length:
                cache.past.crop(length - cache.cached)
            else:
                cache.past = None
            cache.cached = length
        del cache.tokens[length:]
        return length

    def rewind_point(self, cache: _SequenceCache, length: int) -> int:
        layers = _layers(cache.past)
        crops = layers and all(map(_holds_everything, layers)) and not length <= self._rope_switch < cache.cached
        return length if crops or length >= cache.cached else 0

    def free(self, cache: _SequenceCache) -> None:
        cache.past = cache.encoded = None

    def _forward(self, cache: _SequenceCache, tokens: Sequence[int], count: int) -> Logits:
        cache.tokens += tokens
        if not count and not self._prefills_in_chunks:
            return np.empty((0, 0), np.float32)
        crosses_switch = cache.cached <= self._rope_switch < len(cache.tokens)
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

    def _chunked_prefill_matches(self, half_cached: _SequenceCache) -> bool:
        """Whether two chunks give the logits of one. Mamba's layers forget their state when they get several tokens."""
        whole, parts = self.forward([BatchItem(self.open([10]), _PROBE, 4), BatchItem(half_cached, _PROBE[4:], 4)])
        return bool(np.allclose(whole, parts, atol=1e-3))


def load_general(
    folder: Path, config: Any, weights: Weights, packer: Packer[HostArray], options: LoadOptions, why: str
) -> Backend:
    network, how = load_network(folder, config, weights, packer, options)
    return TransformersBackend(network, f"general path: transformers {how} ({why})", options)


def _layers(cache: Any) -> list[Any]:
    return list(getattr(getattr(cache, "self_attention_cache", cache), "layers", []))


def _holds_everything(layer: Any) -> bool:
    if type(layer) is DynamicSlidingWindowLayer:
        return bool(layer.get_seq_length() < layer.sliding_window)
    return type(layer) is DynamicLayer


def _token_bytes(config: Any, dtype: torch.dtype) -> int:
    """Estimate the KV cache's bytes for a token, from the keys that most configs share."""
    heads, width = getattr(config, "num_attention_heads", None) or 1, getattr(config, "hidden_size", 0)
    kv_width = (getattr(config, "num_key_value_heads", None) or heads) * (
        getattr(config, "head_dim", 0) or width // heads
    )
    return int(2 * getattr(config, "num_hidden_layers", 1) * kv_width * dtype.itemsize)
