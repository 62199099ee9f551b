"""The forward of a decoder-only transformer. A family says how its layers are built."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Final, Generic, NamedTuple

from modules.backends.architectures.layers import rope
from modules.backends.architectures.layers.attention import Attention, head_size
from modules.backends.architectures.layers.experts import MixtureOfExperts
from modules.backends.architectures.layers.linear import LayerReader
from modules.backends.architectures.layers.mlp import GatedMlp
from modules.backends.architectures.network import Network
from modules.backends.packer import EMBEDDING_BITS, Packer
from modules.kernels.formats.blocks import dense
from modules.kernels.ops import Batch
from modules.kernels.plans import Array, AttentionPlan, HostArray, RoPE, SequenceSlice
from modules.weights.checkpoint import EMBEDDING, HEAD, Checkpoint
from modules.weights.gguf.config import expert_sizes_reason

# The config keys that the shared layers honour, and then those that cannot change the result.
_KNOWN_KEYS: Final = frozenset(
    """attention_bias head_dim hidden_act hidden_size intermediate_size layer_types max_position_embeddings
    max_window_layers mlp_bias model_type num_attention_heads num_hidden_layers num_key_value_heads rms_norm_eps
    rope_parameters rope_scaling rope_theta sliding_window tie_word_embeddings use_sliding_window vocab_size
    original_max_position_embeddings

    _attn_implementation_autoset _from_model_config _name_or_path architectures attention_dropout bos_token_id
    cache_implementation dtype eos_token_id gradient_checkpointing initializer_range is_llama_config max_length
    model_name pad_token_id pretraining_tp torch_dtype transformers.js_config transformers_version unsloth_fixed
    unsloth_version use_cache""".split()  # noqa: SIM905
)
_KNOWN_WHEN_FALSE: Final = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "rope_interleaved",
    "use_bidirectional_attention",
    "use_mrope",
)
_EXPERT_KEYS: Final = ("num_experts_per_tok", "num_local_experts", "output_router_logits", "router_aux_loss_coef")


class DecoderLayer(NamedTuple, Generic[Array]):
    attention: Attention[Array]
    mlp: GatedMlp[Array] | MixtureOfExperts[Array]


class Scales(NamedTuple):
    """What a family multiplies its embeddings and its logits by."""

    embedding: float = 1
    logits: float = 1


class Family(NamedTuple):
    """A family of decoders with a tuned forward."""

    name: str
    load_layer: Callable[[LayerReader[Any]], DecoderLayer[Any]]
    config_keys: tuple[str, ...] = ()
    """The keys that it honours beside the common ones. A config with any other takes the general path."""
    load_ropes: Callable[[Any], Sequence[RoPE]] = lambda config: [rope.load_rope(config)]
    scales: Callable[[Any], Scales] = lambda config: Scales()
    norm_offset: float = 0
    """What is added to the stored weights of its norms."""
    activation: tuple[str, str] = ("hidden_act", "silu")
    """The config key that names it, and the value for which its layers are built."""
    has_experts: bool = False

    def unsupported_reason(self, folder: Path, config: Any) -> str | None:
        """Return why the tuned forward might not compute what transformers does, or None if it does."""
        stated = json.loads((folder / "config.json").read_bytes())
        known = {*_KNOWN_KEYS, *self.config_keys, *(key for key in _KNOWN_WHEN_FALSE if not stated.get(key))}
        known.update(_EXPERT_KEYS if self.has_experts else ())
        if unknown := stated.keys() - known:
            return f"the tuned forward does not know the config key {min(unknown)}"
        if reason := rope.unsupported_reason(config):
            return reason
        if self.has_experts and (reason := expert_sizes_reason(config)):
            return reason
        activation = getattr(config, self.activation[0])
        return None if activation == self.activation[1] else f"the tuned forward does not know {activation}"


class Decoder(Network[Array]):
    """An embedding, a family's layers, a final RMS norm and an LM head."""

    _layers: list[DecoderLayer[Array]]

    def __init__(self, family: Family, checkpoint: Checkpoint, packer: Packer[Array]) -> None:
        self.name, self.ops, config = family.name, packer.ops, checkpoint.config
        self.vocabulary_size = config.vocab_size
        self.context_size: int = config.max_position_embeddings
        self.kv_shape = (config.num_hidden_layers, config.num_key_value_heads, head_size(config))
        self._epsilon = float(config.rms_norm_eps)
        self._ropes, self._scales = rope.stacked(family.load_ropes(config)), family.scales(config)
        table = (config.vocab_size, config.hidden_size)
        embedding, head = (partial(checkpoint.read, name, table) for name in (EMBEDDING, HEAD))
        self._embedding = self._head = packer.matrix("embedding", lambda: [embedding()], min_bits=EMBEDDING_BITS)
        # Like transformers, keep a stored head that differs, although the config says that it is tied.
        if not config.tie_word_embeddings or (HEAD in checkpoint and not dense(head()).equal(dense(embedding()))):
            self._head = packer.matrix("head", lambda: [head()], min_bits=EMBEDDING_BITS)
        readers = (
            LayerReader(checkpoint, packer, index, family.norm_offset) for index in range(config.num_hidden_layers)
        )
        self._layers = list(map(family.load_layer, readers))
        self.idle_weights = sum(mlp.idle_weights for _, mlp in self._layers if isinstance(mlp, MixtureOfExperts))
        norm = checkpoint.read_dense("model.norm.weight", table[1:]).float() + family.norm_offset
        self._norm = self.ops.array(norm * self._scales.logits)

    def plan(self, slices: Sequence[SequenceSlice]) -> AttentionPlan[HostArray]:
        return self.ops.plan_attention(slices, self._ropes)

    def forward(self, batch: Batch[Array, AttentionPlan[Array]], pool: Array) -> Array:
        ops, last, (tokens, logit_rows, plan) = self.ops, len(self._layers) - 1, batch
        x = ops.embed(self._embedding, tokens)
        if self._scales.embedding != 1:
            x = ops.scale(x, self._scales.embedding)
        for index, (attention, mlp) in enumerate(self._layers):
            # Once the last layer has cached its keys and values, only the rows that need logits go on.
            x = attention.forward(ops, x, pool, index, plan, logit_rows if index == last else None)
            x = mlp.forward(ops, x)
        return ops.linear(ops.rms_norm(x, self._norm, self._epsilon), self._head)
