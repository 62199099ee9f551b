"""Grouped-query attention with RoPE."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple

from modules.backends.architectures.cache_layout import KvShape
from modules.backends.architectures.layers.reader import LayerReader, Linear, Projection
from modules.backends.architectures.layers.rope import head_size, load_rope
from modules.backends.architectures.layers.sublayer import Pass
from modules.kernels.layer_options import NO_WINDOW, AttentionOptions
from modules.kernels.plans import Array, RoPE


class Attention(NamedTuple, Generic[Array]):
    qkv: Linear[Array]
    options: AttentionOptions[Array]
    pool: int
    rope: int
    gate: Linear[Array] | None
    """Gives the logits of a gate on the result: one for each of its columns, or for each head."""
    out: Linear[Array]

    def forward(self, context: Pass[Array], rows: Array) -> Array:
        ops, pools, plan, _ = context
        qkv, rotations = ops.linear(rows, *self.qkv), plan.rotations[self.rope]
        attended = ops.attend(qkv, self.options, rotations, pools.kv[self.pool], plan.attention[self.pool])
        return ops.sigmoid_gate(attended, ops.linear(rows, *self.gate)) if self.gate else attended


def qkv_projections(config: Any) -> list[Projection]:
    heads = {"q": config.num_attention_heads, "k": config.num_key_value_heads, "v": config.num_key_value_heads}
    return [Projection(f"self_attn.{name}_proj", count * head_size(config)) for name, count in heads.items()]


def load_attention(
    reader: LayerReader[Array],
    *,
    projections: Sequence[Projection] = (),
    bias: bool = False,
    out_bias: bool | None = None,
    qk_norm: bool = False,
    rope: RoPE | None = None,
    window: int | None = None,
    scale: float | None = None,
    gate: Projection | None = None,
    shares_cache: bool = False,
    **options: Any,
) -> Attention[Array]:
    """Read a layer's attention. Any other `options` are fields of `AttentionOptions`."""
    config = reader.config
    width, size = config.hidden_size, head_size(config)
    shape = KvShape(kv_heads=config.num_key_value_heads, head_size=size, window=window or NO_WINDOW)
    pool, layer = reader.cache.last_kv(shape) if shares_cache else reader.cache.add_kv(shape)
    norms = ["self_attn.q_norm"] if shares_cache else ["self_attn.q_norm", "self_attn.k_norm"]
    out = Projection("self_attn.o_proj", width)
    return Attention(
        qkv=reader.linear(width, *projections or qkv_projections(config), bias=bias),
        options=AttentionOptions(
            head_size=size,
            scale=scale or size**-0.5,
            layer=layer,
            window=shape.window,
            shares_cache=shares_cache,
            qk_norms=reader.norm(*norms, size=size) if qk_norm else None,
            epsilon=reader.epsilon,
            **options,
        ),
        pool=pool,
        rope=reader.add_rope(rope or load_rope(config, reader.layer_type)),
        gate=reader.linear(width, gate, bias=bias and gate.picked is not None) if gate else None,
        out=reader.linear(config.num_attention_heads * size, out, bias=bias if out_bias is None else out_bias),
    )
