"""The general path: any causal architecture through transformers' own modelling code, with one cache a sequence."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final

import numpy as np
import torch

from modules.backends.contract import Backend, Feed, LoadOptions, Logits, Tokenizer
from modules.backends.transformers_loading import load_network, load_tokenizer

_CACHE_NAMES: Final = ("cache", "past_key_values", "cache_params", "state")
_CONTEXT_NAMES: Final = ("max_position_embeddings", "max_seq_len", "seq_length")


@dataclass
class _Sequence:
    cache: Any = None
    tokens: list[int] = field(default_factory=list)
    cached: int = 0


class TransformersBackend:
    def __init__(self, network: Any, description: str) -> None:
        self.description = description
        self._network = network
        self._device = network.device
        self._parameters = inspect.signature(network.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._parameters), None)
        config = network.config.get_text_config()
        sizes = (getattr(config, name, None) for name in _CONTEXT_NAMES)
        recurrent = self._cache_name == "state"
        self.context_size: int | None = None if recurrent else next((n for n in sizes if n and n > 0), None)
        rotary = getattr(config, "rope_parameters", None) or {}
        # Past this length LongRoPE turns every position differently, the cached ones too.
        self._rotary_switch = rotary.get("rope_type") == "longrope" and rotary["original_max_position_embeddings"]
        self._reads_chunks = True
        self._reads_chunks = not getattr(network, "_is_stateful", False) or self._chunks_add_up()

    def open(self) -> _Sequence:
        return _Sequence()

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        with torch.inference_mode():
            return [self._forward(*feed) for feed in feeds]

    def free(self, sequence: _Sequence) -> None:
        sequence.cache = None

    def _forward(self, sequence: _Sequence, tokens: Sequence[int], count: int) -> Logits:
        sequence.tokens += tokens
        if not count and not self._reads_chunks:
            return np.empty((0, 0), np.float32)
        crosses_switch = sequence.cached <= self._rotary_switch < len(sequence.tokens)
        if crosses_switch or (not self._reads_chunks and len(sequence.tokens) > sequence.cached + 1):
            sequence.cache, sequence.cached = None, 0
        arguments: dict[str, Any] = {
            "input_ids": torch.tensor([sequence.tokens[sequence.cached :]], device=self._device)
        }
        if self._cache_name:
            arguments |= {self._cache_name: sequence.cache, "use_cache": True}
        if "logits_to_keep" in self._parameters:
            arguments["logits_to_keep"] = max(count, 1)  # 0 would mean all
        output = self._network(**arguments)
        sequence.cache = next((output[name] for name in _CACHE_NAMES if name in output), None)
        sequence.cached = 0 if sequence.cache is None else len(sequence.tokens)
        rows: Logits = output.logits[0, output.logits.shape[1] - count :].float().cpu().numpy()
        return rows

    def _chunks_add_up(self) -> bool:
        """Some recurrent layers, such as Mamba's, forget their state when they get more than one token."""
        tokens, split = list(range(10, 18)), self.open()
        whole, _, parts = self.forward(
            [Feed(self.open(), tokens, 4), Feed(split, tokens[:4], 1), Feed(split, tokens[4:], 4)]
        )
        return bool(np.allclose(whole, parts, atol=1e-3))


def load_transformers(folder: Path, options: LoadOptions) -> tuple[Backend, Tokenizer]:
    network, description = load_network(folder, options)
    return TransformersBackend(network, description), load_tokenizer(folder, network, options)
