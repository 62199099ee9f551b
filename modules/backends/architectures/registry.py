"""The model families that have a tuned forward. Any other takes the general path."""

from collections.abc import Mapping
from typing import Final

from modules.backends.architectures import (
    gemma3,
    granite,
    llama,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen3,
    qwen3_moe,
    rwkv4,
    rwkv6,
    rwkv7,
    smollm3,
)
from modules.backends.architectures.decoder import Family
from modules.backends.architectures.rwkv import RwkvVersion

FAMILIES: Final[Mapping[str, Family]] = {
    "gemma3_text": gemma3.GEMMA3,
    "granite": granite.GRANITE,
    "granitemoe": granite.GRANITE_MOE,
    "llama": llama.LLAMA,
    "mistral": mistral.MISTRAL,
    "mixtral": mixtral.MIXTRAL,
    "phi3": phi3.PHI3,
    "qwen2": qwen2.QWEN2,
    "qwen3": qwen3.QWEN3,
    "qwen3_moe": qwen3_moe.QWEN3_MOE,
    "smollm3": smollm3.SMOLLM3,
}
"""By the `model_type` of a transformers config."""

RWKV_VERSIONS: Final[Mapping[str, RwkvVersion]] = {
    "4": rwkv4.RWKV4,
    "6": rwkv6.RWKV6,
    "7": rwkv7.RWKV7,
}
