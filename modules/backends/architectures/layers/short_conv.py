"""The causal convolution over a few tokens, and LFM's gated block around it."""

from typing import Generic, NamedTuple

from modules.backends.architectures.layers.reader import LayerReader, Linear, Projection
from modules.backends.architectures.layers.sublayer import Pass
from modules.kernels.plans import Array


class ShortConv(NamedTuple, Generic[Array]):
    weights: Array
    """[tap, channel]"""
    silu: bool
    layer: int
    """Its place in the pool of states."""

    def forward(self, context: Pass[Array], rows: Array) -> Array:
        ops, pools, plan, _ = context
        assert plan.recurrence
        return ops.short_conv(rows, self.weights, self.silu, pools.states, self.layer, plan.recurrence)


class GatedConv(NamedTuple, Generic[Array]):
    input_gate: Linear[Array]
    output_gate: Linear[Array]
    values: Linear[Array]
    conv: ShortConv[Array]
    out: Linear[Array]

    def forward(self, context: Pass[Array], rows: Array) -> Array:
        ops = context.ops
        gated = ops.multiply(ops.linear(rows, *self.input_gate), ops.linear(rows, *self.values))
        return ops.multiply(ops.linear(rows, *self.output_gate), self.conv.forward(context, gated))


def load_short_conv(
    reader: LayerReader[Array], name: str, channels: int, taps: int, silu: bool = False, more_state: int = 0
) -> ShortConv[Array]:
    """Read a convolution. Its layer's state gets room for `more_state` floats after its own."""
    weights = reader.ops.array(reader.floats(f"{name}.weight", channels, 1, taps)[:, 0].T.contiguous())
    return ShortConv(weights=weights, silu=silu, layer=reader.cache.add_state((taps - 1) * channels + more_state))


def load_gated_conv(reader: LayerReader[Array]) -> GatedConv[Array]:
    width = reader.config.hidden_size
    parts = (Projection("conv.in_proj", 3 * width).part(index, 3) for index in range(3))
    input_gate, output_gate, values = (reader.linear(width, part) for part in parts)
    return GatedConv(
        input_gate=input_gate,
        output_gate=output_gate,
        values=values,
        conv=load_short_conv(reader, "conv.conv", width, reader.config.conv_L_cache),
        out=reader.linear(width, Projection("conv.out_proj", width)),
    )
