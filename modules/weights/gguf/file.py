"""A GGUF model's metadata and raw tensors, over all of its shards. None of this imports torch."""

from collections import Counter
from functools import cache
from math import prod
from pathlib import Path
from typing import Final

import gguf
import numpy as np
from gguf import GGMLQuantizationType, LlamaFileType
from numpy.typing import NDArray

from modules.errors import ModelError
from modules.weights.checkpoints.local import files_of
from modules.weights.gguf.header import TensorInfo, damaged, read_header, shown

FLOAT_TYPES: Final = {
    GGMLQuantizationType.F32: "float32",
    GGMLQuantizationType.F16: "float16",
    GGMLQuantizationType.BF16: "bfloat16",
}
"""With torch's names for them."""
_FILE_TYPES: Final = {each.value: each.name.partition("_")[2] for each in LlamaFileType if "_" in each.name}


class GgufFile:
    """The model that a file holds or, if it is split, begins. Raises a ModelError unless its headers are sound."""

    def __init__(self, path: Path) -> None:
        self.path, self.paths, self.metadata = path, files_of(path), read_header(path).metadata
        self.tensors: dict[str, TensorInfo] = {}
        for index, shard in enumerate(self.paths):
            self._add_shard(index, shard)
        expected = self.metadata.single("split.tensors.count", len(self.tensors))
        if expected != len(self.tensors):
            raise damaged(path, f"its parts have {len(self.tensors):,} tensors, and should have {shown(expected)}")

    @property
    def count(self) -> int:
        """The number of weights."""
        return sum(prod(tensor.shape) for tensor in self.tensors.values())

    @property
    def is_quantised(self) -> bool:
        return any(tensor.type not in FLOAT_TYPES for tensor in self.tensors.values())

    @property
    def main_type(self) -> GGMLQuantizationType | None:
        """The type of most of the weights."""
        counts: Counter[GGMLQuantizationType | None] = Counter()
        for tensor in self.tensors.values():
            counts[tensor.type] += prod(tensor.shape)
        return max(counts, key=counts.__getitem__, default=None)

    @property
    def type_name(self) -> str:
        """The name of the file's mix of types, such as Q4_K_M."""
        main_type = self.main_type
        stated = _FILE_TYPES.get(self.metadata.single("general.file_type"))
        return stated or ("unknown" if main_type is None else main_type.name)

    def read(self, name: str) -> NDArray[np.uint8]:
        """Return a tensor's bytes, a row of them for each of its rows. Mapped pages would stay beside a packed copy."""
        tensor = self.tensors[name]
        data = np.empty(tensor.size, np.uint8)
        with tensor.path.open("rb") as file:
            file.seek(tensor.offset)
            if file.readinto(data.data) != tensor.size:
                raise damaged(tensor.path, f"the file ends before the tensor {name} does")
        return data.reshape(*tensor.shape[:-1], -1)

    def mapped(self, name: str) -> NDArray[np.uint8]:
        """Return the same bytes, which are read only as they are used."""
        tensor = self.tensors[name]
        return np.memmap(tensor.path, np.uint8, "r", tensor.offset, tensor.size).reshape(*tensor.shape[:-1], -1)

    def _add_shard(self, index: int, shard: Path) -> None:
        if not shard.is_file():
            raise ModelError(f"it is incomplete: {shard.name} is missing.")
        metadata, tensors = read_header(shard)
        number, count = metadata.single("split.no", 0), metadata.single("split.count") or 1
        if not isinstance(number, int) or not isinstance(count, int):
            raise damaged(shard, "its part's number is not a number")
        if (number, count) != (index, len(self.paths)):
            raise ModelError(
                f"{shard.name} is part {number + 1} of {count}. Keep the parts' names, and name the first of them."
            )
        if repeated := tensors.keys() & self.tensors.keys():
            raise damaged(shard, f"an earlier part has {shown(min(repeated))} too")
        self.tensors.update(tensors)


@cache
def can_dequantise(type: GGMLQuantizationType | None) -> bool:
    """Whether the `gguf` package can turn this type into floats."""
    if type is None:
        return False
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[type][1]), np.uint8), type)
    except NotImplementedError:
        return False
    return True
