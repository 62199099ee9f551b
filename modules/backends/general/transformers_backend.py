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

from modules.backends.contract import Backend, Feed, Logits
from modules.backends.devices import CPU, cache_budget
from modules.backends.general.transformers_network import load_network
from modules.backends.packer import Packer
from modules.core.load_options import LoadOptions
from modules.weights.safetensors_reader import Weights

_CACHE_NAMES: Final = ("cache", "past_key_values", "cache_params", "state")
_ATTENTION_LAYERS: Final = (DynamicLayer, DynamicSlidingWindowLayer)
_PROBE: Final = range(10, 18)
_CONTEXT_NAMES: Final = ("max_position_embeddings", "max_seq_len", "seq_length")


@dataclass
class _Sequence:
    source: Sequence[int]
    encoded: Any = None
    cache: Any = None
    tokens: list[int] = field(default_factory=list)
    cached: int = 0


class TransformersBackend(Backend):
    def __init__(self, network: Any, description: str, options: LoadOptions) -> None:
        self._network, self._device = network, CPU if network.device.type == "meta" else network.device  # if offloaded
        self.description, self.budget = description, cache_budget(options, self._device)
        self.chunk = 256 if self._device.type == "cpu" else 2048
        self._parameters = inspect.signature(network.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._parameters), None)
        config = network.config.get_text_config()
        sizes = (getattr(config, name, None) for name in _CONTEXT_NAMES)
        self.context_size = None if self._cache_name == "state" else next((n for n in sizes if n and n > 0), None)
        self._token_bytes = 0 if self._cache_name in ("state", "cache_params") else _token_bytes(config, network.dtype)
        if network.config.is_encoder_decoder:
            starts = (network.generation_config.decoder_start_token_id, network.generation_config.forced_bos_token_id)
            self.decoder_start = tuple(token for token in starts if token is not None)
        rotary = getattr(config, "rope_parameters", None) or {}
        # Past this length LongRoPE turns every position differently, the cached ones too.
        self._rotary_switch = rotary.get("rope_type") == "longrope" and rotary["original_max_position_embeddings"]
        self._reads_chunks = True
        probe = self.open([10])
        self.forward([Feed(probe, _PROBE[:4], 1)])
        kinds = {type(layer) for layer in _layers(probe.cache)}
        self._reads_chunks = (bool(kinds) and kinds <= set(_ATTENTION_LAYERS)) or self._chunks_add_up(probe)
        # In 16 bits, tokens that are read together round differently enough to change a seeded reply.
        exact = kinds == {DynamicLayer} and network.dtype == torch.float32 and not self._rotary_switch
        self.speculates = exact and not options.no_speculation

    def cache_bytes(self, length: int) -> int:
        return length * self._token_bytes

    def open(self, source: Sequence[int] = ()) -> _Sequence:
        return _Sequence(source)

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        with torch.inference_mode():
            return [self._forward(feed.sequence, feed.tokens, feed.logits) for feed in feeds]

    def fork(self, sequence: _Sequence) -> _Sequence:
        # Attention layers replace their tensors and never write in them, so a fork shares those.
        layers = [layer for layer in _layers(sequence.cache) if type(layer) in _ATTENTION_LAYERS]
        shared = {id(tensor): tensor for layer in layers for tensor in (layer.keys, layer.values)}
        with torch.inference_mode():
            return replace(sequence, cache=copy.deepcopy(sequence.cache, shared), tokens=list(sequence.tokens))

    def rewind(self, sequence: _Sequence, length: int) -> int:
        length = self.reach(sequence, length)
        if length < sequence.cached:
            if length:
                sequence.cache.crop(length - sequence.cached)
            else:
                sequence.cache = None
            sequence.cached = length
        del sequence.tokens[length:]
        return length

    def reach(self, sequence: _Sequence, length: int) -> int:
        layers = _layers(sequence.cache)
        crops = layers and all(map(_holds_everything, layers)) and not length <= self._rotary_switch < sequence.cached
        return length if crops or length >= sequence.cached else 0

    def free(self, sequence: _Sequence) -> None:
        sequence.cache = sequence.encoded = None

    def _forward(self, sequence: _Sequence, tokens: Sequence[int], count: int) -> Logits:
        sequence.tokens += tokens
        if not count and not self._reads_chunks:
            return np.empty((0, 0), np.float32)
        crosses_switch = sequence.cached <= self._rotary_switch < len(sequence.tokens)
        if crosses_switch or (not self._reads_chunks and len(sequence.tokens) > sequence.cached + 1):
            sequence.cache, sequence.cached = None, 0
        output = self._network(**self._arguments(sequence, count))
        sequence.cache = next((output[name] for name in _CACHE_NAMES if name in output), None)
        sequence.cached = 0 if sequence.cache is None else len(sequence.tokens)
        rows: Logits = output.logits[0, output.logits.shape[1] - count :].float().cpu().numpy()
        return rows

    def _arguments(self, sequence: _Sequence, count: int) -> dict[str, Any]:
        unread = torch.tensor([sequence.tokens[sequence.cached :]], device=self._device)
        arguments: dict[str, Any] = {"input_ids": unread}
        if self.decoder_start:
            if sequence.encoded is None:
                sequence.encoded = self._network.get_encoder()(torch.tensor([sequence.source], device=self._device))
            arguments = {"decoder_input_ids": unread, "encoder_outputs": sequence.encoded}
        if self._cache_name:
            arguments |= {self._cache_name: sequence.cache, "use_cache": True}
        if "logits_to_keep" in self._parameters:
            arguments["logits_to_keep"] = max(count, 1)  # 0 would mean all
        return arguments

    def _chunks_add_up(self, half_read: _Sequence) -> bool:
        """Some recurrent layers, such as Mamba's, forget their state when they get more than one token."""
        whole, parts = self.forward([Feed(self.open([10]), _PROBE, 4), Feed(half_read, _PROBE[4:], 4)])
        return bool(np.allclose(whole, parts, atol=1e-3))


def load_general(
    folder: Path, config: Any, weights: Weights, packer: Packer, options: LoadOptions, why: str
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
    """An estimate, from the names that most configs share."""
    heads, width = getattr(config, "num_attention_heads", None) or 1, getattr(config, "hidden_size", 0)
    key_width = (getattr(config, "num_key_value_heads", None) or heads) * (
        getattr(config, "head_dim", 0) or width // heads
    )
    return int(2 * getattr(config, "num_hidden_layers", 1) * key_width * dtype.itemsize)
