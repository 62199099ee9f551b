"""How much memory a model's weights will take, told from its files without loading them."""

import json
from collections.abc import Callable
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Final, NamedTuple

from modules.core.files import as_mapping
from modules.core.memory import amount, room_for_weights
from modules.errors import ModelError
from modules.weights.checkpoints.local import files_of, is_gguf, suffix_of
from modules.weights.gguf.file import GgufFile
from modules.weights.gguf.header import TensorInfo
from modules.weights.gguf.support import stays_packed, unsupported_reason

_BITS: Final = {"int8": 8.5, "int5": 5.8, "int4": 4.8}  # for each weight, with the scales and the 8-bit embedding
_REQUANTISED: Final = ("IQ1", "IQ2", "IQ3", "TQ", "NVFP4")  # how the names of the block types with no kernel begin
_SPARE_BYTES: Final = 1e9
_LEFT_IN_FILE: Final = "per_layer_token_embd.weight"

Preflight = Callable[[Path, int], None]
"""Raises for a model that could never run, before its weights are downloaded. It gets what `estimate` takes."""


class Footprint(NamedTuple):
    """The memory that a model's weights take once torch has loaded them."""

    exact: int
    """Bytes."""
    quantisable: int = 0
    """How many weights `--weights` applies to."""
    expert_share: float = 0
    """How much of it is experts, which a tuned forward on a CPU can leave on the disk."""

    def size(self, weights: str) -> int:
        return int(self.quantisable * _BITS[weights] / 8) if weights in _BITS and self.quantisable else self.exact

    def smallest_loss(self, room: int) -> str | None:
        """Return the most exact `--weights` with which the model fits, if there is one, of those for any device."""
        return next((weights for weights in ("exact", "int8", "int4") if self.size(weights) <= room), None)

    def must_map_experts(self, weights: str) -> bool:
        """Whether it runs on a CPU only with its experts on the disk. The cache needs room beside them."""
        needed, room = self.size(weights), room_for_weights(on_cpu=True)
        return needed * (1 - self.expert_share) < room < needed + _SPARE_BYTES and self.expert_share > 0

    def require_room(self, weights: str, on_cpu: bool, advice: str | None = None) -> None:
        """Raise if the weights do not fit. Otherwise the system would kill the server halfway through the load."""
        needed, room = self.size(weights), room_for_weights(on_cpu)
        if needed > room:
            fitting = self.smallest_loss(room)
            otherwise = f"{advice or 'Close other programs'}, or choose a smaller model."
            way = f"It fits with --weights {fitting}." if fitting else otherwise
            raise ModelError(f"it is too large: its weights take {amount(needed)}, and {amount(room)} is free. {way}")


def size_on_disk(path: Path) -> int:
    return sum(file.stat().st_size for file in files_of(path))


def footprint(path: Path, on_cpu: bool, general_path: bool = False) -> Footprint:
    """Return a local model's footprint on our engine."""
    if not is_gguf(path):
        return estimate(path, size_on_disk(path), on_cpu)
    file = GgufFile(path)
    is_tuned = not general_path and not unsupported_reason(file)
    if not is_tuned and not (on_cpu and stays_packed(file)):
        return Footprint(file.count * (4 if on_cpu else 2))  # transformers unpacks it to float32, or else to bfloat16
    size = sum(_loaded_size(tensor) for name, tensor in file.tensors.items() if name != _LEFT_IN_FILE)
    experts = sum(_loaded_size(tensor) for name, tensor in file.tensors.items() if name.endswith("_exps.weight"))
    return Footprint(
        size, quantisable=0 if file.is_quantised else file.count, expert_share=experts / size if is_tuned else 0
    )


def _loaded_size(tensor: TensorInfo) -> int:
    is_requantised = tensor.type is not None and tensor.type.name.startswith(_REQUANTISED)
    return int(prod(tensor.shape) * _BITS["int8"] / 8) if is_requantised else tensor.size


def estimate(path: Path, size: int, on_cpu: bool) -> Footprint:
    """Estimate a footprint from the size on disk, and a file's suffix or a folder's config. A GGUF's is a minimum."""
    if is_gguf(path) or suffix_of(path) == ".gguf":
        return Footprint(size)
    config = {"dtype": "bfloat16"}
    with suppress(OSError, ValueError):
        config = as_mapping(json.loads((path / "config.json").read_bytes()))
    if quantisation := as_mapping(config.get("quantization_config")):
        is_unpacked = on_cpu and quantisation.get("quant_method") == "fp8"  # to float32
        return Footprint(size * 4 if is_unpacked else size)
    is_float32 = (config.get("dtype") or config.get("torch_dtype") or "float32") == "float32"
    return Footprint(exact=size, quantisable=size // (4 if is_float32 else 2))
