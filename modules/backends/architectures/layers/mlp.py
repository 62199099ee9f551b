"""The gated MLP."""

from typing import Generic, NamedTuple

from modules.backends.architectures.layers.linear import LayerReader, Linear
from modules.kernels.ops import Ops
from modules.kernels.plans import Array


class GatedMlp(NamedTuple, Generic[Array]):
    """A SwiGLU sublayer, with the RMS norm before it."""

    norm: Array
    epsilon: float
    gate_up: Linear[Array]
    down: Linear[Array]

    def forward(self, ops: Ops[Array], x: Array) -> None:
        """Add its output to the residual stream `x`, in place."""
        norm, epsilon, gate_up, down = self
        gated = ops.swiglu(ops.linear(ops.rms_norm(x, norm, epsilon), *gate_up))
        ops.linear(gated, *down, onto=x)


def load_mlp(reader: LayerReader[Array], *, bias: bool = False) -> GatedMlp[Array]:
    config = reader.config
    width, inner = config.hidden_size, config.intermediate_size
    return GatedMlp(
        norm=reader.vector({"post_attention_layernorm.weight": width}),
        epsilon=float(config.rms_norm_eps),
        gate_up=reader.linear({"mlp.gate_proj": inner, "mlp.up_proj": inner}, width, bias),
        down=reader.linear({"mlp.down_proj": width}, inner, bias),
    )
