"""Grouped-query attention with RoPE, an optional sliding window, and optional QK norms."""

from typing import Any, Generic, NamedTuple

from modules.backends.architectures.layers.linear import LayerReader, Linear
from modules.kernels.ops import Ops
from modules.kernels.plans import Array, AttentionPlan


class Attention(NamedTuple, Generic[Array]):
    """An attention sublayer, with the RMS norm before it."""

    norm: Array
    epsilon: float
    qkv: Linear[Array]
    qk_norms: Array | None
    window: int
    out: Linear[Array]

    def forward(
        self, ops: Ops[Array], x: Array, pool: Array, layer: int, plan: AttentionPlan[Array], kept_rows: Array | None
    ) -> Array:
        """Add its output to the residual stream `x`, and return that: all of it, or only the `kept_rows`."""
        norm, epsilon, qkv, qk_norms, window, out = self
        projected = ops.linear(ops.rms_norm(x, norm, epsilon), *qkv)
        attended = ops.attend(projected, qk_norms, epsilon, window, pool, layer, plan)
        if kept_rows is not None:
            x, attended = ops.take(x, kept_rows), ops.take(attended, kept_rows)
        return ops.linear(attended, *out, onto=x)


def load_attention(
    reader: LayerReader[Array],
    *,
    qkv_bias: bool = False,
    out_bias: bool = False,
    qk_norm: bool = False,
    window: int | None = None,
) -> Attention[Array]:
    config = reader.config
    width, size = config.hidden_size, head_size(config)
    queries, keys = config.num_attention_heads * size, config.num_key_value_heads * size
    projections = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    norms = {"self_attn.q_norm.weight": size, "self_attn.k_norm.weight": size}
    return Attention(
        norm=reader.vector({"input_layernorm.weight": width}),
        epsilon=float(config.rms_norm_eps),
        qkv=reader.linear(projections, width, qkv_bias),
        qk_norms=reader.vector(norms) if qk_norm else None,
        window=window or config.max_position_embeddings,
        out=reader.linear({"self_attn.o_proj": width}, queries, out_bias),
    )


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def layer_window(config: Any, index: int) -> int | None:
    """Return a layer's sliding window, from a config that has `layer_types`. None means full attention."""
    return config.sliding_window if config.layer_types[index] == "sliding_attention" else None
