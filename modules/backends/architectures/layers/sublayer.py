"""How attention, an MLP or any other block joins the residual stream."""

from typing import Generic, NamedTuple, Protocol

from modules.backends.architectures.layers.reader import LayerReader, Linear
from modules.kernels.ops import Ops, Pools
from modules.kernels.plans import Array, Plan


class Pass(NamedTuple, Generic[Array]):
    """What every layer gets in a forward pass."""

    ops: Ops[Array]
    pools: Pools[Array]
    plan: Plan[Array]
    embedded: Array | None = None
    """The tokens' embeddings, in a model with per-layer inputs."""


class Block(Protocol[Array]):
    """The inside of a sublayer."""

    @property
    def out(self) -> Linear[Array] | None:
        """Its last linear layer, which the sublayer applies so that it can add onto the residual stream."""

    def forward(self, context: Pass[Array], rows: Array) -> Array:
        """Return the input of `out`, or the result if there is none."""


class Sublayer(NamedTuple, Generic[Array]):
    """A block between optional RMS norms, whose scaled output is added to the residual stream."""

    block: Block[Array]
    epsilon: float
    norm: Array | None = None
    post_norm: Array | None = None
    scale: float = 1

    def forward(self, context: Pass[Array], x: Array) -> Array:
        """Return the residual stream `x` plus its output. `x` may be overwritten."""
        if self.block.out and self.post_norm is None and self.scale == 1:
            return context.ops.linear(self._inner(context, x), *self.block.out, onto=x)
        return context.ops.add(x, self.output(context, x))

    def output(self, context: Pass[Array], x: Array) -> Array:
        ops, rows = context.ops, self._inner(context, x)
        if self.block.out:
            rows = ops.linear(rows, *self.block.out)
        if self.post_norm is not None:
            rows = ops.rms_norm(rows, self.post_norm, self.epsilon)
        return rows if self.scale == 1 else ops.scale(rows, self.scale)

    def _inner(self, context: Pass[Array], x: Array) -> Array:
        return self.block.forward(context, x if self.norm is None else context.ops.rms_norm(x, self.norm, self.epsilon))


class DecoderLayer(NamedTuple, Generic[Array]):
    mixer: Sublayer[Array]
    """Attention or a recurrence: the only part that has a cache."""
    rest: tuple[Sublayer[Array], ...]
    scale: float = 1
    """Of the residual stream after the layer."""

    def finish(self, context: Pass[Array], x: Array) -> Array:
        """Run all that follows the mixer."""
        for sublayer in self.rest:
            x = sublayer.forward(context, x)
        return x if self.scale == 1 else context.ops.scale(x, self.scale)


def load_sublayer(
    reader: LayerReader[Array], block: Block[Array], norm: str | None, post_norm: str | None = None, scale: float = 1
) -> Sublayer[Array]:
    before, after = (reader.norm(name) if name else None for name in (norm, post_norm))
    return Sublayer(block=block, epsilon=reader.epsilon, norm=before, post_norm=after, scale=float(scale))


def pre_norm_layer(
    reader: LayerReader[Array], mixer: Block[Array], mlp: Block[Array], scale: float = 1
) -> DecoderLayer[Array]:
    """Llama's layer, with a norm before each block."""
    return DecoderLayer(
        mixer=load_sublayer(reader, mixer, "input_layernorm", scale=scale),
        rest=(load_sublayer(reader, mlp, "post_attention_layernorm", scale=scale),),
    )


def sandwich_layer(reader: LayerReader[Array], mixer: Block[Array], mlp: Block[Array]) -> DecoderLayer[Array]:
    """Gemma's layer, with a norm on both sides of each block."""
    return DecoderLayer(
        mixer=load_sublayer(reader, mixer, "input_layernorm", "post_attention_layernorm"),
        rest=(load_sublayer(reader, mlp, "pre_feedforward_layernorm", "post_feedforward_layernorm"),),
    )
