"""A GGUF file as a checkpoint, with the names and the layouts that the tuned forwards read."""

from dataclasses import replace
from typing import Any, Final

import numpy as np
import torch
from numpy.typing import NDArray

from modules.kernels.formats.blocks import Blocks, Part, dense
from modules.weights.checkpoint import Checkpoint, RowReader, Shape
from modules.weights.gguf import rwkv_tensors
from modules.weights.gguf.architectures import LONG_ROPE_FACTORS, ROPE_FACTORS
from modules.weights.gguf.config import GgufConfig, architecture_of, read_config
from modules.weights.gguf.file import FLOAT_TYPES, GgufFile
from modules.weights.gguf.hyperparameters import Hyperparameters
from modules.weights.gguf.tensors import canonical_tensor
from modules.weights.rwkv_checkpoint import RwkvConfig

_DTYPES: Final[dict[Any, torch.dtype]] = {type: getattr(torch, name) for type, name in FLOAT_TYPES.items()}
_ROTATED: Final = (".q_proj.", ".k_proj.")
_FACTORS: Final = {ROPE_FACTORS: "factors", LONG_ROPE_FACTORS[0]: "factors", LONG_ROPE_FACTORS[1]: "long_factors"}


class GgufCheckpoint(Checkpoint):
    """A decoder's tensors. Quantised experts come as one matrix, each below the other."""

    config: GgufConfig

    def __init__(self, file: GgufFile) -> None:
        self._file, config, architecture = file, read_config(file), architecture_of(file)
        assert architecture
        self._architecture, self.dtype, self._names, shapes = architecture, _DTYPES.get(file.main_type), {}, {}
        for stored, (shape, *_) in file.tensors.items():
            name, dimensions = canonical_tensor(stored, architecture, config)
            shape = (shape[0], 1, shape[1]) if "taps" in dimensions else (1, *shape)[-len(dimensions) :]
            self._names[name], shapes[name] = stored, shape
        self.shapes = shapes
        factors = {
            key: self.read_dense(f"{name}.weight").float() for name, key in _FACTORS.items() if f"{name}.weight" in self
        }
        ropes = config.rope_parameters
        ropes = (
            {**ropes, **factors}
            if "rope_type" in ropes
            else {**ropes, "full_attention": ropes["full_attention"] | factors}
        )
        layers = [replace(own, rope_parameters=ropes) for own in config.per_layer_config]
        self.config = replace(config, rope_parameters=ropes, per_layer_config=layers)

    def read(self, name: str, shape: Shape | None = None) -> Part:
        if shape and name.endswith(".bias") and name not in self:  # to llama.cpp each bias is optional
            return torch.zeros(shape)
        return super().read(name, shape)

    def _read(self, name: str) -> Part:
        stored, shape = self._names[name], self.shapes[name]
        data = self._file.read(stored)
        if self._architecture.interleaves_rope and any(part in name for part in _ROTATED):
            pairs = data.reshape(-1, self.config.head_dim // 2, 2, data.size // shape[0])
            data = pairs.swapaxes(1, 2).reshape(data.shape)
        part = as_part(self._file, stored, data)
        if isinstance(part, Blocks) and len(shape) > 1 and shape[1] > 1:
            return part
        values = dense(part).reshape(shape)
        if stored.endswith(".ssm_a"):
            return values.float().neg().log()
        is_shifted = stored.endswith("norm.weight") and not stored.endswith(".ssm_norm.weight")
        return values.float() - self._architecture.norm_offset if is_shifted else values

    def _row_reader(self, name: str) -> RowReader:
        mapped = self._file.mapped(self._names[name])
        return lambda rows: as_part(self._file, self._names[name], np.asarray(mapped[rows]))


class RwkvGgufCheckpoint(Checkpoint):
    """An RWKV model's tensors, as a `.pth` file has them."""

    config: RwkvConfig

    def __init__(self, file: GgufFile) -> None:
        keys, self._file, self.dtype = Hyperparameters(file), file, _DTYPES.get(file.main_type)
        version, width = rwkv_tensors.VERSIONS[keys.architecture], keys.count("embedding_length")
        self._places: dict[str, tuple[str, str, int]] = {}  # the stored name, its kind, and which row of the mixes
        for stored in file.tensors:
            name, kind = rwkv_tensors.describe(stored, version) or ("", "")
            names = [name.replace(rwkv_tensors.FUSED_MIXES, mix) for mix in rwkv_tensors.MIXES[version]]
            self._places |= {own: (stored, kind, row) for row, own in enumerate(names)}
        self.shapes = {name: file.tensors[stored].shape for name, (stored, *_) in self._places.items()}
        self.config = RwkvConfig(
            path=file.path,
            version=version,
            vocabulary_size=file.metadata.length("tokenizer.ggml.tokens"),
            width=width,
            layers=keys.count("block_count"),
            heads=width // keys.count("wkv.head_size"),
            count=file.count,
            dtype=self.dtype or torch.bfloat16,
            initial_states={},
            halves_every=keys.optional_count("rescale_every_n_layers"),
        )

    def _read(self, name: str) -> Part:
        stored, kind, row = self._places[name]
        part = as_part(self._file, stored, self._file.read(stored))
        if kind == "mixes":
            return dense(part).reshape(-1, self.config.width)[row]
        return dense(part).reshape(self.shapes[name]).mT if kind in ("down", "up") else part


def as_part(file: GgufFile, stored: str, data: NDArray[np.uint8]) -> Part:
    """Return rows of a tensor's bytes as a matrix."""
    type: Any = file.tensors[stored].type
    rows = data.reshape(-1, data.shape[-1])
    return torch.from_numpy(rows).view(_DTYPES[type]) if type in _DTYPES else Blocks(type, rows)
