"""Linear layers, and the reader that loads a decoder layer's tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from modules.backends.architectures.cache_layout import CacheLayout
from modules.backends.packer import Packer
from modules.kernels.formats.blocks import Part, dense, take_rows
from modules.kernels.ops import Matmul, Ops
from modules.kernels.plans import Array, RoPE
from modules.weights.checkpoint import Checkpoint, Shape


class Linear(NamedTuple, Generic[Array]):
    """The weights of `Ops.linear`."""

    matrix: Matmul[Array]
    bias: Array | None = None


class Projection(NamedTuple):
    """A stored linear layer, or some of its rows."""

    name: str
    rows: int
    picked: NDArray[np.int64] | None = None

    def pick(self, part: Part) -> Part:
        return part if self.picked is None else take_rows(part, self.picked)

    def part(self, index: int, parts: int) -> "Projection":
        """Return one of some equal runs of its rows."""
        return self._replace(picked=np.split(np.arange(self.rows), parts)[index])


@dataclass(frozen=True)
class LayerReader(Generic[Array]):
    """Reads a checkpoint's tensors by their names under a prefix, and collects the caches and RoPEs of all layers."""

    checkpoint: Checkpoint
    packer: Packer[Array]
    config: Any
    """With this layer's own values, where layers differ."""
    norm_offset: float = 0
    """What is added to the stored weights of norms."""
    prefix: str = "model"
    index: int = 0
    cache: CacheLayout = field(default_factory=CacheLayout)
    ropes: list[RoPE] = field(default_factory=list)

    @property
    def ops(self) -> Ops[Array]:
        return self.packer.ops

    @property
    def epsilon(self) -> float:
        return float(self.config.rms_norm_eps if hasattr(self.config, "rms_norm_eps") else self.config.norm_eps)

    @property
    def layer_type(self) -> str:
        types = getattr(self.config, "layer_types", None) or ()
        return str(types[self.index]) if self.index < len(types) else "full_attention"

    @property
    def window(self) -> int | None:
        """The layer's sliding window, if `layer_types` gives it one."""
        return self.config.sliding_window if self.layer_type == "sliding_attention" else None

    def __contains__(self, name: str) -> bool:
        return f"{self.prefix}.{name}" in self.checkpoint

    def read(self, name: str, shape: Shape) -> Part:
        return self.checkpoint.read(f"{self.prefix}.{name}", shape)

    def floats(self, name: str, *shape: int) -> torch.Tensor:
        return dense(self.read(name, shape)).float()

    def norm(self, *names: str, size: int = 0, scale: float = 1) -> Array:
        """Read the weights of some RMS norms, and join them. By default each is as wide as the model."""
        weights = torch.cat([self.floats(f"{name}.weight", size or self.config.hidden_size) for name in names])
        return self.ops.array((weights + self.norm_offset) * scale)

    def matrix(self, name: str, read: Callable[[], Sequence[Part]]) -> Matmul[Array]:
        return self.packer.matrix(f"{self.prefix}.{name}", read)

    def linear(self, columns: int, *projections: Projection, bias: bool = False) -> Linear[Array]:
        """Read some projections of one input, and fuse them."""

        def read(part: str, *shape: int) -> list[Part]:
            return [each.pick(self.read(f"{each.name}.{part}", (each.rows, *shape))) for each in projections]

        starts = "".join(f".{each.picked[0]}" for each in projections if each.picked is not None)
        return Linear(
            matrix=self.matrix(min(each.name for each in projections) + starts, lambda: read("weight", columns)),
            bias=self.ops.array(torch.cat([dense(part).float() for part in read("bias")])) if bias else None,
        )

    def add_rope(self, rope: RoPE) -> int:
        """Return a RoPE's index in the plan. Layers with equal ones share it."""
        for index, known in enumerate(self.ropes):
            if all(map(np.array_equal, rope, known)):  # type: ignore[arg-type]
                return index
        self.ropes.append(rope)
        return len(self.ropes) - 1
