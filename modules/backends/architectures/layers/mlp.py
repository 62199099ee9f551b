"""The gated MLP."""

from typing import Generic, NamedTuple

from modules.backends.architectures.layers.linear import LayerReader, Linear
from modules.backends.architectures.layers.residual import Residual, load_residual
from modules.kernels.ops import Ops
from modules.kernels.plans import Array


class GatedMlp(NamedTuple, Generic[Array]):
    """A SwiGLU or GeGLU sublayer, with the RMS norm before it."""

    norm: Array
    epsilon: float
    gate_up: Linear[Array]
    is_gelu: bool
    down: Linear[Array]
    residual: Residual[Array]

    def forward(self, ops: Ops[Array], x: Array) -> Array:
        """Return the residual stream `x` plus its output."""
        norm, epsilon, gate_up, is_gelu, down, residual = self
        projected = ops.linear(ops.rms_norm(x, norm, epsilon), *gate_up)
        return residual.add_linear(ops, x, ops.geglu(projected) if is_gelu else ops.swiglu(projected), down)


def load_mlp(
    reader: LayerReader[Array],
    *,
    bias: bool = False,
    is_fused: bool = False,
    is_gelu: bool = False,
    norm: str = "post_attention_layernorm",
    residual: Residual[Array] | None = None,
) -> GatedMlp[Array]:
    config = reader.config
    width, inner = config.hidden_size, config.intermediate_size
    projections = {"mlp.gate_up_proj": 2 * inner} if is_fused else {"mlp.gate_proj": inner, "mlp.up_proj": inner}
    return GatedMlp(
        norm=reader.norm({norm: width}),
        epsilon=float(config.rms_norm_eps),
        gate_up=reader.linear(projections, width, bias),
        is_gelu=is_gelu,
        down=reader.linear({"mlp.down_proj": width}, inner, bias),
        residual=residual or load_residual(reader),
    )
