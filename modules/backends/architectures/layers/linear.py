"""Linear layers, and the reader that loads a decoder layer's tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple

import torch

from modules.backends.packer import Packer
from modules.kernels.formats.blocks import Part, dense
from modules.kernels.ops import Matmul
from modules.kernels.plans import Array
from modules.weights.checkpoint import Checkpoint, Shape


class Linear(NamedTuple, Generic[Array]):
    """The weights of `Ops.linear`."""

    matrix: Matmul[Array]
    bias: Array | None = None


class LayerReader(Generic[Array]):
    """Reads the tensors of one layer of a checkpoint, by their names within it."""

    def __init__(self, checkpoint: Checkpoint, packer: Packer[Array], index: int, norm_offset: float = 0) -> None:
        self.config, self.index, self.ops, self._norm_offset = checkpoint.config, index, packer.ops, norm_offset
        self._checkpoint, self._packer, self._prefix = checkpoint, packer, f"model.layers.{index}"

    def __contains__(self, name: str) -> bool:
        return f"{self._prefix}.{name}" in self._checkpoint

    def read(self, name: str, shape: Shape) -> Part:
        return self._checkpoint.read(f"{self._prefix}.{name}", shape)

    def norm(self, sizes: Mapping[str, int]) -> Array:
        """Read the weights of the RMS norms of these names and sizes, and join them."""
        return self.ops.array(self._joined(sizes, "weight") + self._norm_offset)

    def matrix(self, name: str, read: Callable[[], Sequence[Part]]) -> Matmul[Array]:
        return self._packer.matrix(f"{self._prefix}.{name}", read)

    def linear(self, rows: Mapping[str, int], columns: int, bias: bool) -> Linear[Array]:
        """Read the projections of these names and numbers of rows, and fuse them into one."""
        return Linear(
            matrix=self.matrix(
                min(rows), lambda: [self.read(f"{name}.weight", (rows[name], columns)) for name in rows]
            ),
            bias=self.ops.array(self._joined(rows, "bias")) if bias else None,
        )

    def _joined(self, sizes: Mapping[str, int], part: str) -> torch.Tensor:
        return torch.cat([dense(self.read(f"{name}.{part}", (size,))).float() for name, size in sizes.items()])
