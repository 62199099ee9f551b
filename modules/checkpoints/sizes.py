"""How much memory a model's weights will take, told from its files without loading them."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Final

from modules.checkpoints.local import parts_of, weight_files
from modules.errors import ModelError
from modules.memory import amount, room_for_weights

_BITS: Final = {"int8": 8.5, "int4": 4.8}  # a weight, with its share of the scales and of the 8-bit embedding


def size_on_disk(path: Path) -> int:
    files = map(path.with_name, parts_of(path.name) or [path.name]) if path.is_file() else weight_files(path)
    return sum(file.stat().st_size for file in files)


def size_in_memory(path: Path, weights: str = "exact") -> int:
    size = size_on_disk(path)
    return int(size * _BITS[weights] / _stored_bits(path)) if weights in _BITS and path.suffix != ".gguf" else size


def smallest_loss(path: Path, room: int) -> str | None:
    """The most exact `--weights` with which the model fits, if there is one."""
    return next((weights for weights in ("exact", *_BITS) if size_in_memory(path, weights) <= room), None)


def require_room(path: Path, weights: str, on_cpu: bool) -> None:
    """Else the system would end the whole server halfway through the load."""
    needed, room = size_in_memory(path, weights), room_for_weights(on_cpu)
    if needed > room:
        fitting = smallest_loss(path, room)
        advice = f"It fits with --weights {fitting}." if fitting else "Close other programs, or choose a smaller model."
        raise ModelError(f"it is too large: its weights take {amount(needed)}, and {amount(room)} is free. {advice}")


def _stored_bits(path: Path) -> int:
    with suppress(OSError, ValueError, AttributeError):
        config = json.loads((path / "config.json").read_bytes())
        return 32 if (config.get("dtype") or config.get("torch_dtype") or "float32") == "float32" else 16
    return 16
