"""A GGUF file as a checkpoint."""

from dataclasses import replace
from typing import Final

import gguf
import torch

from modules.kernels.formats.blocks import Blocks, Part
from modules.weights.checkpoint import Checkpoint, Shape
from modules.weights.gguf.config import GgufConfig, architecture_of, read_config
from modules.weights.gguf.file import FLOAT_TYPES, GgufFile
from modules.weights.gguf.tensors import ROPE_FACTORS, canonical_name

_DTYPES: Final = {type: getattr(torch, name) for type, name in FLOAT_TYPES.items()}
_ROTATED: Final = (".q_proj.", ".k_proj.")


class GgufCheckpoint(Checkpoint):
    """The tensors of a file that has a tuned forward, with transformers' names and order of rows."""

    config: GgufConfig

    def __init__(self, file: GgufFile) -> None:
        self._file, self.config = file, read_config(file)
        architecture = architecture_of(file)
        assert architecture
        self._architecture, self._names = (
            architecture,
            {canonical_name(name, architecture): name for name in file.tensors},
        )
        self.shapes = {name: _as_matrix(file.tensors[stored].shape) for name, stored in self._names.items()}
        self.dtype = next((dtype for type, dtype in _DTYPES.items() if type == file.main_type), None)
        if ROPE_FACTORS in self:
            factors = self.read_dense(ROPE_FACTORS).float()
            self.config = replace(self.config, rope_parameters={**self.config.rope_parameters, "factors": factors})

    def read(self, name: str, shape: Shape | None = None) -> Part:
        if shape and name.endswith(".bias") and name not in self:  # to llama.cpp each bias is optional
            return torch.zeros(shape)
        return super().read(name, shape)

    def _read(self, name: str) -> Part:
        tensor, data = self._file.tensors[self._names[name]], self._file.read(self._names[name])
        assert tensor.type is not None
        if tensor.type not in _DTYPES and len(tensor.shape) == 1:
            data, dtype = gguf.dequantize(data, tensor.type), torch.float32
        else:
            dtype = _DTYPES.get(tensor.type, torch.uint8)
        rows = torch.from_numpy(data.reshape(_as_matrix(data.shape))).view(dtype)
        if self._architecture.norm_offset and name.endswith("norm.weight"):
            return rows.float() - self._architecture.norm_offset
        if self._architecture.interleaves_rope and any(part in name for part in _ROTATED):
            rows = rows.unflatten(0, (-1, self.config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2).contiguous()
        return Blocks(tensor.type, rows.numpy()) if dtype == torch.uint8 else rows


def _as_matrix(shape: Shape) -> Shape:
    """Return the shape with its experts, if any, one below the other."""
    return (shape[0] * shape[1], shape[2]) if len(shape) == 3 else shape
