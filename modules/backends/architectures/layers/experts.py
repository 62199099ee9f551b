"""The mixture of experts: a router picks a few gated MLPs for each token."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Final, Generic, NamedTuple

import numpy as np

from modules.backends.architectures.layers.mlp import SWIGLU
from modules.backends.architectures.layers.reader import LayerReader
from modules.backends.architectures.layers.sublayer import Pass
from modules.kernels.formats.blocks import Blocks, Part, take_rows
from modules.kernels.layer_options import Glu
from modules.kernels.ops import Experts, Matmul
from modules.kernels.plans import Array
from modules.weights.layer_sizes import expert_sizes

_ROUTERS: Final = (
    "mlp.gate",
    "mlp.router",
    "router.proj",
    "block_sparse_moe.gate",
    "block_sparse_moe.router",
    "block_sparse_moe.router.layer",
)
# Checkpoints hold the gate, up and down projections in one of three layouts.
STACKED: Final = ("mlp.experts.gate_proj", "mlp.experts.up_proj", "mlp.experts.down_proj")
_FUSED: Final = (
    ("experts.gate_up_proj", "experts.down_proj"),
    ("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
    ("mlp.experts.gate_up_proj.weight", "mlp.experts.down_proj.weight"),
    ("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"),
    ("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
)
_SEPARATE: Final = (
    ("mlp.experts.{}.gate_proj.weight", "mlp.experts.{}.up_proj.weight", "mlp.experts.{}.down_proj.weight"),
    tuple(f"block_sparse_moe.experts.{{}}.{name}.weight" for name in ("w1", "w3", "w2")),
)

ReadProjection = Callable[[LayerReader[Any], int, int, int, int], list[Part]]


@dataclass(frozen=True)
class Router(Generic[Array]):
    """A router. Its weights stay exact with `--weights` and in a self-draft: a wrong expert is a large error."""

    matrix: Matmul[Array]
    bias: Array | None
    used: int
    renormalises: bool
    scales: Array | None = None


class MixtureOfExperts(NamedTuple, Generic[Array]):
    router: Router[Array]
    experts: Experts[Array]
    out: None = None

    def forward(self, context: Pass[Array], rows: Array, routed_by: Array | None = None) -> Array:
        ops, router = context.ops, self.router
        logits = ops.linear(rows if routed_by is None else routed_by, router.matrix, router.bias)
        return ops.mix_experts(rows, *ops.route(logits, router.used, router.renormalises, router.scales), self.experts)


def read_projection(reader: LayerReader[Any], which: int, count: int, rows: int, columns: int) -> list[Part]:
    """Return the gate, up or down projection of all experts, one below the other."""
    if f"{STACKED[which]}.weight" in reader:
        return [_read_stack(reader, f"{STACKED[which]}.weight", count, rows, columns)]
    for gate_up, down in _FUSED:
        if gate_up in reader and which < 2:
            half = np.arange(count * 2 * rows).reshape(count, 2, rows)[:, which].ravel()
            return [take_rows(_read_stack(reader, gate_up, count, 2 * rows, columns), half)]
        if gate_up in reader:
            return [_read_stack(reader, down, count, rows, columns)]
    names = next((names for names in _SEPARATE if names[0].format(0) in reader), _SEPARATE[0])
    return [reader.read(names[which].format(expert), (rows, columns)) for expert in range(count)]


def load_experts(
    reader: LayerReader[Array],
    activation: Glu = SWIGLU,
    *,
    renormalises: bool = True,
    scales: Array | None = None,
    read: ReadProjection = read_projection,
) -> MixtureOfExperts[Array]:
    ops, width, (count, used, inner) = reader.ops, reader.config.hidden_size, expert_sizes(reader.config)
    name = next((name for name in _ROUTERS if f"{name}.weight" in reader), _ROUTERS[0])
    gate, up, down = (
        reader.packer.experts(f"{reader.prefix}.experts.{which}", partial(read, reader, which, count, *shape))
        for which, shape in enumerate([(inner, width), (inner, width), (width, inner)])
    )
    router = Router(
        matrix=ops.matrix([reader.read(f"{name}.weight", (count, width))]),
        bias=ops.array(reader.floats(f"{name}.bias", count)) if f"{name}.bias" in reader else None,
        used=used,
        renormalises=renormalises,
        scales=scales,
    )
    return MixtureOfExperts(router, Experts(gate=gate, up=up, down=down, number=count, activation=activation))


def _read_stack(reader: LayerReader[Any], name: str, count: int, rows: int, columns: int) -> Part:
    part = reader.read(name, (count, rows, columns))
    return part if isinstance(part, Blocks) else part.flatten(0, 1)
