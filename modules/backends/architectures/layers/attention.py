"""Grouped-query attention with RoPE, an optional sliding window, and optional QK norms."""

from typing import Any, Generic, NamedTuple

from modules.backends.architectures.layers.linear import LayerReader, Linear
from modules.backends.architectures.layers.residual import Residual, load_residual
from modules.kernels.ops import Ops
from modules.kernels.plans import Array, AttentionPlan


class Attention(NamedTuple, Generic[Array]):
    """An attention sublayer, with the RMS norm before it."""

    norm: Array
    epsilon: float
    qkv: Linear[Array]
    qk_norms: Array | None
    rope: int
    """Which of the family's RoPEs it uses."""
    window: int
    out: Linear[Array]
    residual: Residual[Array]

    def forward(
        self, ops: Ops[Array], x: Array, pool: Array, layer: int, plan: AttentionPlan[Array], kept_rows: Array | None
    ) -> Array:
        """Add its output to the residual stream `x`, and return that: all of it, or only the `kept_rows`."""
        norm, epsilon, qkv, qk_norms, rope, window, out, residual = self
        projected = ops.linear(ops.rms_norm(x, norm, epsilon), *qkv)
        attended = ops.attend(
            projected, qk_norms, epsilon, window, pool, layer, plan._replace(cos=plan.cos[rope], sin=plan.sin[rope])
        )
        if kept_rows is not None:
            x, attended = ops.take(x, kept_rows), ops.take(attended, kept_rows)
        return residual.add_linear(ops, x, attended, out)


def load_attention(
    reader: LayerReader[Array],
    *,
    qkv_bias: bool = False,
    out_bias: bool = False,
    qk_norm: bool = False,
    is_fused: bool = False,
    rope: int = 0,
    window: int | None = None,
    residual: Residual[Array] | None = None,
) -> Attention[Array]:
    config = reader.config
    width, size = config.hidden_size, head_size(config)
    queries, keys = config.num_attention_heads * size, config.num_key_value_heads * size
    projections = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    if is_fused:
        projections = {"self_attn.qkv_proj": queries + 2 * keys}
    return Attention(
        norm=reader.norm({"input_layernorm": width}),
        epsilon=float(config.rms_norm_eps),
        qkv=reader.linear(projections, width, qkv_bias),
        qk_norms=reader.norm({"self_attn.q_norm": size, "self_attn.k_norm": size}) if qk_norm else None,
        rope=rope,
        window=window or config.max_position_embeddings,
        out=reader.linear({"self_attn.o_proj": width}, queries, out_bias),
        residual=residual or load_residual(reader),
    )


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def layer_window(config: Any, index: int) -> int | None:
    """Return a layer's sliding window, from a config that has `layer_types`. None means full attention."""
    return config.sliding_window if config.layer_types[index] == "sliding_attention" else None
