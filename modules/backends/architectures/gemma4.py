"""Gemma 4: two sizes of head, last layers that read earlier ones' caches, per-layer inputs, and experts."""

from typing import Any, Final, Generic, NamedTuple

from modules.backends.architectures.gemma import GEMMA2
from modules.backends.architectures.layers.attention import load_attention, qkv_projections
from modules.backends.architectures.layers.experts import MixtureOfExperts, load_experts
from modules.backends.architectures.layers.layer_inputs import load_layer_input
from modules.backends.architectures.layers.mlp import GEGLU, load_mlp
from modules.backends.architectures.layers.reader import LayerReader
from modules.backends.architectures.layers.sublayer import (
    DecoderLayer,
    Pass,
    Sublayer,
    load_sublayer,
)
from modules.kernels.plans import Array
from modules.weights.layer_sizes import expert_sizes


class _DenseAndExperts(NamedTuple, Generic[Array]):
    """An MLP beside a mixture of experts, each between its own norms."""

    dense: Sublayer[Array]
    mixture: MixtureOfExperts[Array]
    router_norm: Array
    norm: Array
    post_norm: Array
    out: None = None

    def forward(self, context: Pass[Array], rows: Array) -> Array:
        ops, epsilon = context.ops, self.dense.epsilon
        routed_by = ops.rms_norm(rows, self.router_norm, epsilon)
        mixed = self.mixture.forward(context, ops.rms_norm(rows, self.norm, epsilon), routed_by)
        return ops.add(self.dense.output(context, rows), ops.rms_norm(mixed, self.post_norm, epsilon))


def _load_mlp_sublayer(reader: LayerReader[Array], inner: int) -> Sublayer[Array]:
    ops, width, mlp = reader.ops, reader.config.hidden_size, load_mlp(reader, GEGLU, inner=inner)
    if not (count := expert_sizes(reader.config).number):
        return load_sublayer(reader, mlp, "pre_feedforward_layernorm", "post_feedforward_layernorm")
    both = _DenseAndExperts(
        dense=load_sublayer(reader, mlp, "pre_feedforward_layernorm", "post_feedforward_layernorm_1"),
        mixture=load_experts(reader, GEGLU, scales=ops.array(reader.floats("router.per_expert_scale", count))),
        router_norm=ops.array(reader.floats("router.scale", width) * width**-0.5),
        norm=reader.norm("pre_feedforward_layernorm_2"),
        post_norm=reader.norm("post_feedforward_layernorm_2"),
    )
    return load_sublayer(reader, both, None, "post_feedforward_layernorm")


def _load_layer(reader: LayerReader[Array]) -> DecoderLayer[Array]:
    config, (queries, keys, values) = reader.config, qkv_projections(reader.config)
    shares_cache = reader.index >= config.num_hidden_layers - config.num_kv_shared_layers
    values = keys if config.attention_k_eq_v and not reader.window else values
    attention = load_attention(
        reader,
        projections=[queries] if shares_cache else [queries, keys, values],
        bias=config.attention_bias,
        qk_norm=True,
        window=reader.window,
        scale=1,
        shares_cache=shares_cache,
        normalises_values=True,
    )
    inner = config.intermediate_size * (2 if shares_cache and config.use_double_wide_mlp else 1)
    rest = [_load_mlp_sublayer(reader, inner)]
    if getattr(config, "hidden_size_per_layer_input", 0):
        rest.append(load_sublayer(reader, load_layer_input(reader), None, "post_per_layer_input_norm"))
    return DecoderLayer(
        mixer=load_sublayer(reader, attention, "input_layernorm", "post_attention_layernorm"),
        rest=tuple(rest),
        scale=float(reader.floats("layer_scalar", 1)) if "layer_scalar" in reader else 1,
    )


def _own_reason(config: Any) -> str | None:
    if config.use_bidirectional_attention == "all" or config.num_kv_shared_layers >= config.num_hidden_layers:
        return "the tuned forward needs causal attention, and layers with a cache of their own"
    if getattr(config, "vocab_size_per_layer_input", config.vocab_size) != config.vocab_size:
        return (
            "the tuned forward needs per-layer inputs for every token" if config.hidden_size_per_layer_input else None
        )
    return None


GEMMA4: Final = GEMMA2._replace(
    name="Gemma 4",
    load_layer=_load_layer,
    config_keys=tuple(
        """attention_k_eq_v enable_moe_block final_logit_softcapping global_head_dim hidden_activation
        hidden_size_per_layer_input num_global_key_value_heads num_kv_shared_layers per_layer_config top_k_experts
        use_bidirectional_attention use_double_wide_mlp vocab_size_per_layer_input""".split()  # noqa: SIM905
    ),
    norm_offset=0,
    own_reason=_own_reason,
)
