"""`logits_processor_modifier`: an extension adds filters, or transformers' logits processors, to each job."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from modules.errors import ExtensionError
from modules.extensions.extension import Extension, blame
from modules.filters import Filter

_HOOK = "logits_processor_modifier"


class _Processor(Filter):
    def __init__(self, extension: str, processor: Any) -> None:
        self._extension, self._processor = extension, processor

    def apply(self, logits: NDArray[np.float32], tokens: NDArray[np.int64]) -> None:
        import torch

        with blame(self._extension, "its logits processor"), torch.inference_mode():
            logits[:] = self._processor(torch.tensor(tokens)[None], torch.from_numpy(logits)[None])[0].float().numpy()

    def copy(self) -> Self:
        return copy.copy(self)  # as in transformers, one processor serves every beam


def filters_from(extensions: Sequence[Extension], prompt: Sequence[int]) -> list[Filter]:
    """Wrap the extensions' logits processors as filters. Each hook changes the list, or returns a new one."""
    if not (hooked := [extension for extension in extensions if extension.has(_HOOK)]):
        return []
    import torch

    items: list[Any] = []
    owners: dict[int, str] = {}
    for extension in hooked:
        result = extension.call(_HOOK, items, torch.tensor([prompt]), returns=list | None)
        items = items if result is None else result
        for item in items:
            if not isinstance(item, Filter) and not callable(item):
                raise ExtensionError(f"The extension {extension.name} added {item!r}, which is no filter or processor.")
            owners.setdefault(id(item), extension.name)
    return [item if isinstance(item, Filter) else _Processor(owners[id(item)], item) for item in items]
