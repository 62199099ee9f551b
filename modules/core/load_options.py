"""How to load a model, from keywords or from flags."""

import os
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Final, Literal, Self

from modules.core.memory import parse_amount
from modules.errors import InputError

DEFAULT_MODEL: Final = "HuggingFaceTB/SmolLM2-360M-Instruct"
_CHOICES: Final = {"weights": ("exact", "int8", "int4"), "cache_type": (None, "float32", "float16")}


@dataclass(frozen=True)
class LoadOptions:
    """How to load a model. These are the keywords of `load_model`, and the command-line flags of the same names."""

    cpu: bool = False
    threads: int | None = None
    ctx_size: int | None = None
    cache_size: float | None = None
    cache_type: Literal["float32", "float16"] | None = None
    weights: Literal["exact", "int8", "int4"] = "exact"
    draft_model: str | os.PathLike[str] | None = None
    lora: Sequence[str | os.PathLike[str]] = ()
    no_speculation: bool = False
    general_path: bool = False
    tuned_gpu: bool = False
    auto_devices: bool = False
    gpu_memory: Sequence[str | float] = ()
    cpu_memory: str | float | None = None
    rwkv_strategy: str | None = None
    rwkv_state: str | os.PathLike[str] | None = None
    state_cache_size: float = 2
    trust_remote_code: bool = False
    gpu_layers: int | None = None
    extra_flags: str | None = None
    remote_key: str | None = None
    remote_model: str | None = None

    @classmethod
    def parse(cls, keywords: dict[str, Any]) -> Self:
        """One adapter or amount may stand for a list of one."""
        chosen = cls(**keywords)
        loras = [chosen.lora] if isinstance(chosen.lora, str | os.PathLike) else chosen.lora or ()
        chosen = replace(chosen, lora=tuple(dict.fromkeys(map(str, loras))))
        for option in ("threads", "ctx_size", "cache_size", "state_cache_size"):
            if (getattr(chosen, option) or 0) < 0:
                raise InputError(f"{option} cannot be negative.")
        for option, choices in _CHOICES.items():
            if getattr(chosen, option) not in choices:
                raise InputError(f"{option} must be one of: {', '.join(filter(None, choices))}.")
        if isinstance(chosen.gpu_memory, str | int | float):
            chosen = replace(chosen, gpu_memory=[chosen.gpu_memory])
        for limit in (*chosen.gpu_memory, chosen.cpu_memory or 0):
            parse_amount(limit)
        return chosen


def load_options(flags: Namespace) -> dict[str, Any]:
    """Those that were given."""
    values = {option.name: getattr(flags, option.name) for option in fields(LoadOptions)}
    return {name: value for name, value in values.items() if value is not None and value is not False}
