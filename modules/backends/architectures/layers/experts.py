"""The mixture of experts: a router picks a few SwiGLU MLPs for each token."""

from dataclasses import dataclass
from functools import partial
from typing import Final, Generic, NamedTuple

from modules.backends.architectures.layers.linear import LayerReader
from modules.backends.architectures.layers.residual import Residual, load_residual
from modules.kernels.formats.blocks import Part, dense
from modules.kernels.ops import Experts, Matmul, Ops
from modules.kernels.plans import Array

_ROUTERS: Final = ("mlp.gate", "block_sparse_moe.gate", "block_sparse_moe.router", "block_sparse_moe.router.layer")
# Checkpoints hold the gate, up and down projections in one of three layouts.
_STACKED: Final = ("mlp.experts.gate_proj.weight", "mlp.experts.up_proj.weight", "mlp.experts.down_proj.weight")
_FUSED: Final = (
    ("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
    ("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"),
    ("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
)
_SEPARATE: Final = (
    ("mlp.experts.{}.gate_proj.weight", "mlp.experts.{}.up_proj.weight", "mlp.experts.{}.down_proj.weight"),
    tuple(f"block_sparse_moe.experts.{{}}.{name}.weight" for name in ("w1", "w3", "w2")),
)


@dataclass(frozen=True)
class Router(Generic[Array]):
    """A router's weights. They stay exact with `--weights` and in a self-draft: a wrong expert is a large error."""

    matrix: Matmul[Array]


class MixtureOfExperts(NamedTuple, Generic[Array]):
    """A sublayer of experts, with the RMS norm before it."""

    norm: Array
    epsilon: float
    router: Router[Array]
    experts: Experts[Array]
    residual: Residual[Array]
    idle_weights: int
    """How many a token does not use."""

    def forward(self, ops: Ops[Array], x: Array) -> Array:
        """Return the residual stream `x` plus its output."""
        assert ops.mix_experts
        normed = ops.rms_norm(x, self.norm, self.epsilon)
        return self.residual.add(ops, x, ops.mix_experts(normed, ops.linear(normed, self.router.matrix), self.experts))


def load_experts(
    reader: LayerReader[Array], *, inner: int, renormalises: bool = True, residual: Residual[Array] | None = None
) -> MixtureOfExperts[Array]:
    config = reader.config
    width, count, used = config.hidden_size, config.num_local_experts, config.num_experts_per_tok
    router = next((name for name in _ROUTERS if f"{name}.weight" in reader), _ROUTERS[0])
    gate, up, down = (
        reader.matrix(f"experts.{which}", partial(_read_projection, reader, which, count, *shape))
        for which, shape in enumerate([(inner, width), (inner, width), (width, inner)])
    )
    return MixtureOfExperts(
        norm=reader.norm({"post_attention_layernorm": width}),
        epsilon=float(config.rms_norm_eps),
        router=Router(reader.ops.matrix([reader.read(f"{router}.weight", (count, width))])),
        experts=Experts(gate=gate, up=up, down=down, used=used, renormalises=renormalises),
        residual=residual or load_residual(reader),
        idle_weights=3 * (count - used) * inner * width,
    )


def _read_projection(reader: LayerReader[Array], which: int, count: int, rows: int, columns: int) -> list[Part]:
    """Return the gate, up or down projection of all experts, one below the other."""
    if _STACKED[which] in reader:
        return [reader.read(_STACKED[which], (count * rows, columns))]
    for gate_up, down in _FUSED:
        if gate_up in reader and which < 2:
            return list(dense(reader.read(gate_up, (count, 2 * rows, columns))).chunk(2, dim=1)[which])
        if gate_up in reader:
            return list(dense(reader.read(down, (count, rows, columns))))
    names = next((names for names in _SEPARATE if names[0].format(0) in reader), _SEPARATE[0])
    return [reader.read(names[which].format(expert), (rows, columns)) for expert in range(count)]
