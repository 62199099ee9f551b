"""Gated DeltaNet: linear attention by a short convolution and the gated delta rule."""

from typing import Generic, NamedTuple

import torch

from modules.backends.architectures.layers.reader import LayerReader, Linear, Projection
from modules.backends.architectures.layers.short_conv import ShortConv, load_short_conv
from modules.backends.architectures.layers.sublayer import Pass
from modules.kernels.layer_options import DeltaRule
from modules.kernels.plans import Array


class DeltaNet(NamedTuple, Generic[Array]):
    projections: Linear[Array]
    """Of the queries, keys and values, and then of the gates that `Ops.delta_rule` reads."""
    conv: ShortConv[Array]
    rule: DeltaRule[Array]
    out: Linear[Array]

    def forward(self, context: Pass[Array], rows: Array) -> Array:
        ops, pools, plan, _ = context
        assert plan.recurrence
        projected = ops.linear(rows, *self.projections)
        qkv = self.conv.forward(context, projected)
        return ops.delta_rule(qkv, projected, self.rule, pools.states, self.conv.layer, plan.recurrence)


def load_delta_net(reader: LayerReader[Array]) -> DeltaNet[Array]:
    config, ops = reader.config, reader.ops
    heads, key_size, size = config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim
    channels, projections = 2 * config.linear_num_key_heads * key_size + heads * size, []
    for pair in ({"qkv": channels, "z": heads * size}, {"b": heads, "a": heads}):
        merged = f"linear_attn.in_proj_{'_'.join(pair)}"  # as newer GGUF files have them
        apart = [Projection(f"linear_attn.in_proj_{name}", rows) for name, rows in pair.items()]
        projections += [Projection(merged, sum(pair.values()))] if f"{merged}.weight" in reader else apart
    decays = [reader.floats("linear_attn.A_log", heads).exp(), reader.floats("linear_attn.dt_bias", heads)]
    taps, state = config.linear_conv_kernel_dim, heads * key_size * size
    return DeltaNet(
        projections=reader.linear(config.hidden_size, *projections),
        conv=load_short_conv(reader, "linear_attn.conv1d", channels, taps, silu=True, more_state=state),
        rule=DeltaRule(
            key_heads=config.linear_num_key_heads,
            key_size=key_size,
            value_size=size,
            is_tiled=getattr(config, "tiles_value_heads", False),
            decays=ops.array(torch.stack(decays)),
            norm=ops.array(reader.floats("linear_attn.norm.weight", size)),
            epsilon=reader.epsilon,
        ),
        out=reader.linear(heads * size, Projection("linear_attn.out_proj", config.hidden_size)),
    )
