"""A transformers model as a network on our cache, through its attention interface. So it batches and speculates."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Final, Self

import numpy as np
import torch
from transformers import AttentionInterface, DynamicCache

from modules.backends.architectures.cache_layout import CacheLayout, KvShape
from modules.backends.architectures.layers.rope import NO_ROPE, all_parameters
from modules.backends.architectures.layers.short_conv import ShortConv
from modules.backends.architectures.layers.sublayer import Pass
from modules.backends.architectures.network import Network
from modules.backends.general.packed import IMPLEMENTATION, as_rows
from modules.backends.general.tail import Tail
from modules.backends.general.transformers_network import context_size
from modules.kernels.layer_options import NO_WINDOW, AttentionOptions, DeltaRule
from modules.kernels.ops import Batch, Ops, Pools
from modules.kernels.plans import HostArray, Plan, SequenceSlice, plan_rotations
from modules.weights.layer_sizes import unsupported_reason

_LAYER_TYPES: Final = frozenset({"full_attention", "sliding_attention", "linear_attention"})
_DELTA_NET: Final = "Qwen3_5GatedDeltaNet"  # transformers' name for the layer, as one that a kernel may replace
_HARMLESS_TENSORS: Final = frozenset({"position_ids", "s_aux"})


class UnsupportedLayerError(Exception):
    """Something in a model that our cache or kernels cannot stand in for."""


class PagedNetwork(Network[HostArray]):
    """Runs a batch as one long sequence, in which only attention and recurrences know where each sequence begins."""

    def __init__(self, model: Any, ops: Ops[HostArray]) -> None:
        config = model.config.get_text_config()
        _require_plain(model, config)
        self.name, self.ops, self.cache, self._model = config.model_type, ops, CacheLayout(), model
        self.vocabulary_size, self.context_size = config.vocab_size, context_size(config)
        self._windows = {
            at: getattr(own, "sliding_window", None) for at, own in enumerate(DynamicCache(config=config).layers)
        }
        self._attention: dict[Any, tuple[int, AttentionOptions[HostArray]]] = {}
        self._delta_nets = [each for each in model.modules() if getattr(each, "kernel_layer_name", "") == _DELTA_NET]
        self._own_attention = config._attn_implementation
        self._context: Pass[HostArray] | None = None
        self._tail = Tail()

    def __enter__(self) -> Self:
        """Take over the model's layers, and find their caches by running it. An error hands them back."""
        AttentionInterface.register(
            IMPLEMENTATION, lambda *arguments, paged, **named: paged._attend(*arguments, **named)
        )
        self._model.config.get_text_config()._attn_implementation = IMPLEMENTATION
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind:
            self._model.config.get_text_config()._attn_implementation = self._own_attention
            for module in (*self._delta_nets, *self._tail.layers):
                vars(module).pop("forward", None)

    def find_caches(self) -> None:
        for module in self._delta_nets:
            module.forward = partial(self._run_delta_net, module, *self._load_delta_net(module))
        with self._tail.finding(self._model):
            self._logits(*np.zeros((3, 1), np.int64))
        if not self._attention:
            raise UnsupportedLayerError("it has no attention")

    def plan(self, slices: Sequence[SequenceSlice], tokens: HostArray, logit_rows: Sequence[int]) -> Plan[HostArray]:
        return Plan(attention=self._plan_attention(slices), rotations=(plan_rotations(slices, NO_ROPE),))

    def forward(self, batch: Batch[HostArray], pools: Pools[HostArray]) -> HostArray:
        self._context = Pass(self.ops, pools, batch.plan)
        return self._logits(batch.tokens, batch.plan.attention[0].positions, batch.logit_rows)

    def with_draft_head(self) -> Self:
        return self

    def _logits(self, tokens: HostArray, positions: HostArray, rows: HostArray) -> HostArray:
        ids, places, kept = map(torch.from_numpy, (tokens[None], positions[None], rows))
        self._tail.begin_pass(len(tokens), kept)
        with torch.no_grad():
            output = self._model(input_ids=ids, position_ids=places, logits_to_keep=kept, use_cache=False, paged=self)
        return as_rows(output.logits)

    def _attend(self, module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **named: Any) -> Any:
        if not self._context:
            self._add_attention(module, query, key, value, attention_mask, named)
            self._tail.note_cached(key, value)
            return torch.zeros_like(query).transpose(1, 2), None
        (ops, pools, plan, _), (pool, options) = self._context, self._attention[module]
        qkv = as_rows(torch.cat([each.transpose(1, 2) for each in (query, key, value)], dim=2).flatten(2))
        attended = ops.attend(qkv, options, plan.rotations[0], pools.kv[pool], plan.attention[pool])
        return torch.from_numpy(attended).view(1, len(qkv), -1, options.head_size), None

    def _add_attention(self, module: Any, query: Any, key: Any, value: Any, mask: Any, named: dict[str, Any]) -> None:
        tensors = {name for name, each in named.items() if isinstance(each, torch.Tensor)} - _HARMLESS_TENSORS
        is_plain = mask is None and not tensors and key.shape == value.shape and key.shape[2] == 1
        if not is_plain or module in self._attention or not getattr(module, "is_causal", True):
            raise UnsupportedLayerError("its attention is not plain and causal")
        size, index, sinks = query.shape[3], module.layer_idx, named.get("s_aux")
        window = named.get("sliding_window") or self._windows.get(index) or NO_WINDOW  # some state it only by a mask
        pool, layer = self.cache.add_kv(KvShape(kv_heads=key.shape[1], head_size=size, window=window))
        options = AttentionOptions(
            head_size=size,
            scale=named.get("scaling") or size**-0.5,
            layer=layer,
            window=window,
            softcap=named.get("softcap") or 0,
            sinks=None if sinks is None else self.ops.array(sinks),
        )
        self._attention[module] = pool, options

    def _load_delta_net(self, module: Any) -> tuple[ShortConv[HostArray], DeltaRule[HostArray]]:
        weights, state = self.ops.array(module.conv1d.weight[:, 0].T.contiguous()), module.value_dim * module.head_k_dim
        rule = DeltaRule(
            key_heads=module.num_k_heads,
            key_size=module.head_k_dim,
            value_size=module.head_v_dim,
            is_tiled=False,
            decays=self.ops.array(torch.stack([module.A_log.exp(), module.dt_bias])),
            norm=self.ops.array(module.norm.weight),
            epsilon=float(module.layer_norm_epsilon),
        )
        return ShortConv(weights, silu=True, layer=self.cache.add_state(weights[1:].size + state)), rule

    def _run_delta_net(
        self, module: Any, conv: ShortConv[HostArray], rule: DeltaRule[HostArray], hidden_states: Any, **_: Any
    ) -> Any:
        if not self._context:
            self._tail.note_cached(hidden_states)
            return hidden_states
        (ops, pools, plan, _embedded), rows = self._context, hidden_states
        assert plan.recurrence
        gates = torch.cat([module.in_proj_z(rows), module.in_proj_b(rows), module.in_proj_a(rows)], dim=-1)
        qkv = conv.forward(self._context, as_rows(module.in_proj_qkv(rows)))
        mixed = ops.delta_rule(qkv, as_rows(gates), rule, pools.states, conv.layer, plan.recurrence)
        return module.out_proj(torch.from_numpy(mixed)[None])


def _require_plain(model: Any, config: Any) -> None:
    """Refuse what a short probe would not show, because it begins only at some length."""
    layer_types = set(getattr(config, "layer_types", None) or ())
    ropes = {parameters.get("rope_type") for parameters in all_parameters(config)}
    is_plain = layer_types <= _LAYER_TYPES and ropes.isdisjoint({"dynamic", "longrope"})
    has_delta_nets = any(getattr(each, "kernel_layer_name", "") == _DELTA_NET for each in model.modules())
    if "linear_attention" in layer_types and (not has_delta_nets or unsupported_reason(config)):
        raise UnsupportedLayerError("its linear attention has no kernel")
    if not is_plain or getattr(config, "attention_chunk_size", None):
        raise UnsupportedLayerError("its attention or its RoPE cannot be replaced")
