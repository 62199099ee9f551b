"""Linear layers, and the reader that loads a decoder layer's tensors."""

from collections.abc import Mapping
from typing import Generic, NamedTuple

import torch

from modules.backends.packer import Packer
from modules.kernels.formats.blocks import Part
from modules.kernels.ops import Matmul
from modules.kernels.plans import Array
from modules.weights.checkpoint import Checkpoint


class Linear(NamedTuple, Generic[Array]):
    """The weights of `Ops.linear`."""

    matrix: Matmul[Array]
    bias: Array | None = None


class LayerReader(Generic[Array]):
    """Reads the tensors of one layer of a checkpoint, by their names within it."""

    def __init__(self, checkpoint: Checkpoint, packer: Packer[Array], index: int) -> None:
        self.config, self.index = checkpoint.config, index
        self._checkpoint, self._packer, self._prefix = checkpoint, packer, f"model.layers.{index}"

    def vector(self, sizes: Mapping[str, int]) -> Array:
        """Read the vectors of these names and sizes, and join them."""
        parts = [self._checkpoint.read_dense(f"{self._prefix}.{name}", (size,)) for name, size in sizes.items()]
        return self._packer.ops.array(torch.cat(parts))

    def linear(self, rows: Mapping[str, int], columns: int, bias: bool) -> Linear[Array]:
        """Read the projections of these names and numbers of rows, and fuse them into one."""

        def read() -> list[Part]:
            return [self._checkpoint.read(f"{self._prefix}.{name}.weight", (rows[name], columns)) for name in rows]

        return Linear(
            matrix=self._packer.matrix(f"{self._prefix}.{min(rows)}", read),
            bias=self.vector({f"{name}.bias": count for name, count in rows.items()}) if bias else None,
        )
