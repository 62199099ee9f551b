"""The forward that RWKV's versions share. A version says how its layers are built."""

from collections.abc import Callable
from typing import Any, Final, NamedTuple

import torch

from modules.backends.architectures.cache_layout import CacheLayout
from modules.backends.architectures.layers.rwkv_mixes import RwkvLayer, RwkvReader
from modules.backends.architectures.network import Network
from modules.backends.packer import EMBEDDING_BITS, Packer
from modules.kernels.ops import Batch, Pools
from modules.kernels.plans import Array
from modules.weights.checkpoint import Checkpoint

_EPSILON: Final = 1e-5


class RwkvVersion(NamedTuple):
    """A version of RWKV with a tuned forward."""

    load_layer: Callable[[RwkvReader[Any], int], RwkvLayer[Any]]
    folds_input_norm: bool
    """Whether the `rwkv` package normalises the embedding as it loads, and so rounds it to the checkpoint's type."""


class Rwkv(Network[Array]):
    """An embedding, layers of a time mix and a channel mix, a final layer norm and an LM head."""

    _layers: list[RwkvLayer[Array]]

    def __init__(self, version: RwkvVersion, checkpoint: Checkpoint, packer: Packer[Array]) -> None:
        config = checkpoint.config
        self.name, self.ops, width = f"RWKV-{config.version}", packer.ops, config.width
        reader = RwkvReader(checkpoint, packer, width)
        self._norm_in = None if version.folds_input_norm else reader.norm("blocks.0.ln0")
        self._embedding = reader.embedding(normalised=version.folds_input_norm)
        self._norm_out, self._head = reader.norm("ln_out"), reader.matrix("head", min_bits=EMBEDDING_BITS)
        self._heads, self._halves_every = config.heads, config.halves_every
        self.vocabulary_size = config.vocabulary_size
        self._layers = [version.load_layer(reader, index) for index in range(config.layers)]
        wkv_size = width * (width // self._heads if self._heads else 3)
        self.cache = CacheLayout()
        for _ in self._layers:
            self.cache.add_state(2 * width + wkv_size)
        self.initial_state = torch.zeros(config.layers, 2 * width + wkv_size)
        for layer, state in config.initial_states.items():
            self.initial_state[layer, 2 * width :] = state.mT.flatten()

    def forward(self, batch: Batch[Array], pools: Pools[Array]) -> Array:
        ops, (tokens, logit_rows, _), plan, pool = self.ops, batch, batch.plan.recurrence, pools.states
        assert plan
        x = ops.embed(self._embedding, tokens)
        if self._norm_in is not None:
            x = ops.layer_norm(x, self._norm_in, _EPSILON)
        first_values: Array | None = None
        for index, (time, channel) in enumerate(self._layers):
            shifted = ops.token_shift(ops.layer_norm(x, time.norm, _EPSILON), time.mixes, pool, index, 0, plan)
            rows = time.projections.forward(ops, shifted, first_values)
            if not index:
                first_values = rows[2]
            ops.linear(ops.wkv(rows, time.wkv_vectors, self._heads, pool, index, plan), time.output, onto=x)
            shifted = ops.token_shift(ops.layer_norm(x, channel.norm, _EPSILON), channel.mixes, pool, index, 1, plan)
            x = ops.add(x, channel.forward(ops, shifted))
            if self._halves_every and (index + 1) % self._halves_every == 0:
                x = ops.scale(x, 0.5)
        return ops.linear(ops.layer_norm(ops.take(x, logit_rows), self._norm_out, _EPSILON), self._head)
