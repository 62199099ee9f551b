"""The forward of a decoder-only transformer or hybrid. A family says how its layers are built."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Self

from modules.backends.architectures.family import Family
from modules.backends.architectures.layers.layer_inputs import LayerEmbeddings
from modules.backends.architectures.layers.mtp import MTP_WEIGHT, load_mtp
from modules.backends.architectures.layers.reader import LayerReader
from modules.backends.architectures.layers.rope import stretched_context
from modules.backends.architectures.layers.sublayer import DecoderLayer, Pass
from modules.backends.architectures.network import Network
from modules.backends.packer import EMBEDDING_BITS, Packer
from modules.kernels.formats.blocks import dense
from modules.kernels.ops import Batch, Pools
from modules.kernels.plans import Array, HostArray, Plan, SequenceSlice, plan_rotations
from modules.weights.checkpoint import EMBEDDING, HEAD, Checkpoint
from modules.weights.layer_sizes import active_weights


class Decoder(Network[Array]):
    """An embedding, a family's layers, a final RMS norm and an LM head."""

    _layers: list[DecoderLayer[Array]]

    def __init__(self, family: Family, checkpoint: Checkpoint, packer: Packer[Array], with_mtp: bool = False) -> None:
        self.name, self.ops, config = family.name, packer.ops, checkpoint.config
        model = LayerReader(checkpoint, packer, config, family.norm_offset)
        self.cache, self._ropes, self._scales = model.cache, model.ropes, family.scales(config)
        self.vocabulary_size = config.vocab_size
        self.context_size = stretched_context(config, config.max_position_embeddings)
        self._load_tables(checkpoint, packer)
        self._norm, self._epsilon = model.norm("norm", scale=self._scales.logits), model.epsilon
        self._layers, self._last_cached = [], 0
        for index in range(config.num_hidden_layers):
            own, cached = config.per_layer_config[index] if config.is_heterogeneous else config, self.cache.layers
            self._layers.append(
                family.load_layer(replace(model, config=own, prefix=f"model.layers.{index}", index=index))
            )
            self._last_cached = index if self.cache.layers > cached else self._last_cached
        self.has_mtp = with_mtp and family.has_mtp and MTP_WEIGHT in checkpoint
        self._mtp, self._drafts = load_mtp(model, family.load_layer) if self.has_mtp else None, False
        self.rope_switch = max(
            (rope.original_context for rope in self._ropes if rope.long_frequencies is not None), default=0
        )
        self.idle_weights = checkpoint.count - active_weights(config, checkpoint.count)

    def plan(self, slices: Sequence[SequenceSlice], tokens: HostArray, logit_rows: Sequence[int]) -> Plan[HostArray]:
        plan = self._plan_layers(slices, tokens)
        if self._last_cached == len(self._layers) - 1 or not 0 < sum(logit_rows) < len(tokens):
            return plan
        is_kept = [
            at >= each.length - rows for each, rows in zip(slices, logit_rows, strict=True) for at in range(each.length)
        ]
        tails = [each.last(rows) for each, rows in zip(slices, logit_rows, strict=True) if rows]
        return plan._replace(tail=self._plan_layers(tails, tokens[is_kept]))

    def forward(self, batch: Batch[Array], pools: Pools[Array]) -> Array:
        ops, (tokens, logit_rows, plan) = self.ops, batch
        x = self._embed(tokens)
        context = Pass(ops, pools, plan, self._embed(tokens) if self._layer_embeddings else None)
        if self._mtp and self._drafts:
            return self._logits(self._mtp.draft(context, x))
        for index, layer in enumerate(self._layers):
            x = layer.mixer.forward(context, x)
            if index == self._last_cached and not self._mtp and len(logit_rows) < len(tokens):
                # All is cached now, so only the rows that need logits go on.
                x = ops.take(x, logit_rows)
                if not len(x):
                    return self._logits(x)
                if plan.tail:
                    embedded = None if context.embedded is None else ops.take(context.embedded, logit_rows)
                    context = Pass(ops, pools, plan.tail, embedded)
            x = layer.finish(context, x)
        hidden = ops.rms_norm(x, self._norm, self._epsilon)
        if self._mtp:
            self._mtp.follow(context, self._embed(tokens), hidden)
            hidden = ops.take(hidden, logit_rows)
        return self._logits(hidden)

    def self_draft(self) -> Self:
        if not self._mtp:
            return super().self_draft()
        twin = self.with_draft_head()
        twin._drafts = True
        return twin

    def _load_tables(self, checkpoint: Checkpoint, packer: Packer[Array]) -> None:
        config = checkpoint.config
        embedding, head = (
            partial(checkpoint.read, name, (config.vocab_size, config.hidden_size)) for name in (EMBEDDING, HEAD)
        )
        self._embedding = self._head = packer.matrix("embedding", lambda: [embedding()], min_bits=EMBEDDING_BITS)
        # Like transformers, keep a stored head that differs, although the config says that it is tied.
        if not config.tie_word_embeddings or (HEAD in checkpoint and not dense(head()).equal(dense(embedding()))):
            self._head = packer.matrix("head", lambda: [head()], min_bits=EMBEDDING_BITS)
        has_layer_inputs = getattr(config, "hidden_size_per_layer_input", 0)
        self._layer_embeddings = LayerEmbeddings(checkpoint) if has_layer_inputs else None

    def _plan_layers(self, slices: Sequence[SequenceSlice], tokens: HostArray) -> Plan[HostArray]:
        return Plan(
            attention=self._plan_attention(slices),
            rotations=tuple(plan_rotations(slices, rope) for rope in self._ropes),
            layer_inputs=self._layer_embeddings(tokens) if self._layer_embeddings else None,
        )

    def _embed(self, tokens: Array) -> Array:
        x = self.ops.embed(self._embedding, tokens)
        return x if self._scales.embedding == 1 else self.ops.scale(x, self._scales.embedding)

    def _logits(self, hidden: Array) -> Array:
        logits = self.ops.linear(hidden, self._head)
        return self.ops.softcap(logits, self._scales.softcap) if self._scales.softcap else logits
