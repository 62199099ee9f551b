"""The model families that have a tuned forward. Any other takes the general path."""

from collections.abc import Mapping
from typing import Final

from modules.backends.architectures import llama, mistral, qwen2, qwen3, rwkv4, rwkv6, rwkv7
from modules.backends.architectures.decoder import Family
from modules.backends.architectures.rwkv import RwkvVersion

FAMILIES: Final[Mapping[str, Family]] = {
    "llama": llama.LLAMA,
    "mistral": mistral.MISTRAL,
    "qwen2": qwen2.QWEN2,
    "qwen3": qwen3.QWEN3,
}
"""By the `model_type` of a transformers config."""

RWKV_VERSIONS: Final[Mapping[str, RwkvVersion]] = {
    "4": rwkv4.RWKV4,
    "6": rwkv6.RWKV6,
    "7": rwkv7.RWKV7,
}
