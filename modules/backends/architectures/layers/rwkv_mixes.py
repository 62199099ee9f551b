"""RWKV's time mix and channel mix, and the reader that loads their tensors."""

from typing import Generic, NamedTuple, Protocol

import torch

from modules.backends.packer import EMBEDDING_BITS, Packer
from modules.kernels.formats.blocks import Part
from modules.kernels.ops import Matmul, Matrix, Ops
from modules.kernels.plans import Array
from modules.weights.checkpoint import Checkpoint


class Projections(Protocol[Array]):
    """The part of a time mix that differs between versions."""

    def forward(self, ops: Ops[Array], shifted: Array, first_values: Array | None) -> tuple[Array, ...]:
        """Return the rows of `Ops.wkv`, from the token shift's result and, in later layers, the first one's values."""


class TimeMix(NamedTuple, Generic[Array]):
    """RWKV's counterpart of attention."""

    norm: Array
    mixes: Array
    projections: Projections[Array]
    wkv_vectors: Array
    output: Matmul[Array]


class ChannelMix(NamedTuple, Generic[Array]):
    """RWKV's counterpart of an MLP. Before version 7, a receptance gates it."""

    norm: Array
    mixes: Array
    key: Matmul[Array]
    value: Matmul[Array]
    receptance: Matmul[Array] | None

    def forward(self, ops: Ops[Array], shifted: Array) -> Array:
        out = ops.squared_relu_linear(ops.linear(shifted[0], self.key), self.value)
        if self.receptance is not None:
            out = ops.multiply(out, ops.sigmoid(ops.linear(shifted[1], self.receptance)))
        return out


class RwkvLayer(NamedTuple, Generic[Array]):
    time_mix: TimeMix[Array]
    channel_mix: ChannelMix[Array]


class RwkvReader(Generic[Array]):
    """Reads the tensors of an RWKV checkpoint onto a device."""

    def __init__(self, checkpoint: Checkpoint, packer: Packer[Array], width: int) -> None:
        self._read, self._read_part = checkpoint.read_dense, checkpoint.read
        self._packer, self._width, self.ops = packer, width, packer.ops

    def vectors(self, prefix: str, *names: str) -> torch.Tensor:
        """Stack some vectors, on the host."""
        return torch.stack([self._read(prefix + name).float().reshape(self._width) for name in names])

    def norm(self, name: str) -> Array:
        return self.ops.array(self.vectors(f"{name}.", "weight", "bias"))

    def matrix(self, name: str, min_bits: int = 0) -> Matrix[Array]:
        return self._packer.matrix(name, lambda: [self._read_part(f"{name}.weight")], min_bits)

    def low_rank(self, name: str, *index: int) -> Matrix[Array]:
        """Read one half of a low-rank projection. It is stored transposed, and is too small to quantise."""
        return self.ops.matrix([self._read(name)[index].T])

    def embedding(self, normalised: bool) -> Matrix[Array]:
        def read() -> list[Part]:
            if not normalised:
                return [self._read_part("emb.weight")]
            table, weight, bias = map(self._read, ("emb.weight", "blocks.0.ln0.weight", "blocks.0.ln0.bias"))
            return [torch.nn.functional.layer_norm(table, (self._width,), weight, bias)]

        return self._packer.matrix("emb", read, min_bits=EMBEDDING_BITS)

    def time_mix(
        self, index: int, *, projections: Projections[Array], mixes: torch.Tensor, wkv_vectors: torch.Tensor
    ) -> TimeMix[Array]:
        return TimeMix(
            norm=self.norm(f"blocks.{index}.ln1"),
            mixes=self.ops.array(mixes),
            projections=projections,
            wkv_vectors=self.ops.array(wkv_vectors),
            output=self.matrix(f"blocks.{index}.att.output"),
        )

    def channel_mix(self, index: int, *, mixes: torch.Tensor, gated: bool) -> ChannelMix[Array]:
        ffn = f"blocks.{index}.ffn"
        return ChannelMix(
            norm=self.norm(f"blocks.{index}.ln2"),
            mixes=self.ops.array(mixes),
            key=self.matrix(f"{ffn}.key"),
            value=self._sparse_matrix(f"{ffn}.value"),
            receptance=self.matrix(f"{ffn}.receptance") if gated else None,
        )

    def _sparse_matrix(self, name: str) -> Matmul[Array]:
        return self.matrix(name) if self._packer.format else self.ops.sparse_matrix(self._read_part(f"{name}.weight"))
