"""The gated MLP."""

from typing import Final, Generic, NamedTuple

from modules.backends.architectures.layers.reader import LayerReader, Linear, Projection
from modules.backends.architectures.layers.sublayer import Pass
from modules.kernels.layer_options import Glu
from modules.kernels.plans import Array

SWIGLU: Final = Glu("silu")
GEGLU: Final = Glu("gelu")


class GatedMlp(NamedTuple, Generic[Array]):
    gate_up: Linear[Array]
    activation: Glu
    out: Linear[Array]

    def forward(self, context: Pass[Array], rows: Array) -> Array:
        return context.ops.glu(context.ops.linear(rows, *self.gate_up), self.activation)


def load_mlp(
    reader: LayerReader[Array], activation: Glu = SWIGLU, *, name: str = "mlp", inner: int = 0, bias: bool = False
) -> GatedMlp[Array]:
    width, inner = reader.config.hidden_size, inner or reader.config.intermediate_size
    projections = [Projection(f"{name}.gate_proj", inner), Projection(f"{name}.up_proj", inner)]
    if f"{name}.gate_up_proj.weight" in reader:
        projections = [Projection(f"{name}.gate_up_proj", 2 * inner)]
    return GatedMlp(
        gate_up=reader.linear(width, *projections, bias=bias),
        activation=activation,
        out=reader.linear(inner, Projection(f"{name}.down_proj", width), bias=bias),
    )
