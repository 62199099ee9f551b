"""Count a GGUF file's weights from its header. The `gguf` package takes seconds, as it reads the whole vocabulary."""

import struct
from math import prod
from pathlib import Path
from typing import BinaryIO, Final

from modules.errors import ModelError

_STRING, _ARRAY = 8, 9
_WIDTHS: Final = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}  # of the other value types


def count_weights(path: Path) -> int:
    with path.open("rb") as file:
        try:
            tensors, keys = _read(file, "<8xQQ")
            for _ in range(keys):
                _skip(file, _STRING)
                _skip(file, *_read(file, "<I"))
            return sum(_count_tensor(file) for _ in range(tensors))
        except (struct.error, KeyError, ValueError, OSError, RecursionError) as error:
            raise ModelError(f"{path.name} is damaged or incomplete. Download it again.") from error


def _count_tensor(file: BinaryIO) -> int:
    _skip(file, _STRING)
    [dimensions] = _read(file, "<I")
    count = prod(_read(file, "<Q")[0] for _ in range(min(dimensions, 4)))  # ggml has at most four
    _read(file, "<IQ")  # its type and offset
    return count


def _skip(file: BinaryIO, kind: int, count: int = 1) -> None:
    if kind not in (_STRING, _ARRAY):
        file.seek(_WIDTHS[kind] * count, 1)
        return
    for _ in range(count):
        if kind == _STRING:
            file.seek(_read(file, "<Q")[0], 1)
        else:
            _skip(file, *_read(file, "<IQ"))


def _read(file: BinaryIO, layout: str) -> tuple[int, ...]:
    return struct.unpack(layout, file.read(struct.calcsize(layout)))
