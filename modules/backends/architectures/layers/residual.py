"""How a sublayer's output joins the residual stream."""

from typing import Generic, NamedTuple

from modules.backends.architectures.layers.linear import LayerReader, Linear
from modules.kernels.ops import Ops
from modules.kernels.plans import Array


class Residual(NamedTuple, Generic[Array]):
    """Adds the output, after an RMS norm if there is one, and times a scale."""

    norm: Array | None
    epsilon: float
    scale: float

    def add(self, ops: Ops[Array], x: Array, output: Array) -> Array:
        if self.norm is not None:
            output = ops.rms_norm(output, self.norm, self.epsilon)
        return ops.add(x, output if self.scale == 1 else ops.scale(output, self.scale))

    def add_linear(self, ops: Ops[Array], x: Array, rows: Array, linear: Linear[Array]) -> Array:
        """Add the output of the sublayer's last linear layer. `x` may be overwritten."""
        if self.norm is None and self.scale == 1:
            return ops.linear(rows, *linear, onto=x)
        return self.add(ops, x, ops.linear(rows, *linear))


def load_residual(reader: LayerReader[Array], norm: str | None = None, scale: float = 1) -> Residual[Array]:
    config = reader.config
    weight = reader.norm({norm: config.hidden_size}) if norm else None
    return Residual(norm=weight, epsilon=float(config.rms_norm_eps), scale=float(scale))
