"""Checked access to the metadata under a GGUF file's architecture. None of this imports torch."""

import math
from collections.abc import Collection, Mapping
from typing import Any, Final

from modules.weights.gguf.file import GgufFile
from modules.weights.gguf.header import damaged, shown

# People who quantise models add notes under prefixes of their own. Only these change what llama.cpp computes.
_OTHER_PREFIXES: Final = ("prism.", "lilicorr.", "xielu.")


class Hyperparameters:
    def __init__(self, file: GgufFile) -> None:
        self.file, name = file, file.metadata.single("general.architecture")
        if not isinstance(name, str):
            raise damaged(file.path, "it names no architecture")
        self.architecture = name

    def __contains__(self, key: str) -> bool:
        return f"{self.architecture}.{key}" in self.file.metadata

    def get(self, key: str, default: object = None) -> Any:
        return self.file.metadata.single(f"{self.architecture}.{key}", default)

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise damaged(self.file.path, f"it has no {key}" if value is None else f"its {key} is {shown(value)}")
        return float(value)

    def count(self, key: str, default: int | None = None) -> int:
        value = self.positive(key, default)
        if value != int(value) or value >= 2**31:
            raise damaged(self.file.path, f"its {key} is {value:g}")
        return int(value)

    def optional(self, key: str) -> float:
        """Return a value for which absence and 0 both mean none."""
        return self.positive(key) if self.get(key) else 0

    def optional_count(self, key: str) -> int:
        return self.count(key) if self.get(key) else 0

    def listed(self, key: str) -> list[int] | None:
        """Return a key's whole number for each layer, or None if it is absent or a single value."""
        if self.get(key) is not ...:
            return None
        values = self.file.metadata[f"{self.architecture}.{key}"]
        is_whole = not isinstance(values, list) and values.dtype.kind in "biu" and not (values < 0).any()
        if not is_whole or len(values) != self.count("block_count"):
            raise damaged(self.file.path, f"its {key} is not one value for each layer")
        return list(map(int, values))

    def unknown_key(self, known: Collection[str], lists: Collection[str], neutral: Mapping[str, object]) -> str | None:
        """Return why some key might change the result: it is not `known`, `neutral`, or one that may be a list."""
        for key in self.file.metadata:
            own = key.removeprefix(f"{self.architecture}.")
            is_known = own in lists or (own in known and self.get(own) is not ...)
            is_neutral = own in neutral and self.get(own) == neutral[own]
            if key.startswith((f"{self.architecture}.", *_OTHER_PREFIXES)) and not (is_known or is_neutral):
                return f"the tuned forward does not know its {shown(key)}"
        return None
