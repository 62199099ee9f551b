"""The model families that have a tuned forward. Any other takes the general path."""

from collections.abc import Mapping
from typing import Final

from modules.backends.architectures import (
    gemma,
    gemma4,
    gpt_oss,
    granite,
    lfm,
    llama,
    mistral,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    rwkv4,
    rwkv6,
    rwkv7,
    smollm3,
)
from modules.backends.architectures.family import Family
from modules.backends.architectures.rwkv import RwkvVersion

FAMILIES: Final[Mapping[str, Family]] = {
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3,
    "gemma4_text": gemma4.GEMMA4,
    "gemma4_unified_text": gemma4.GEMMA4,
    "gpt_oss": gpt_oss.GPT_OSS,
    "granite": granite.GRANITE,
    "granitemoe": granite.GRANITE_MOE,
    "lfm2": lfm.LFM2,
    "lfm3": lfm.LFM3,
    "llama": llama.LLAMA,
    "ministral3": mistral.MISTRAL3,
    "mistral": mistral.MISTRAL,
    "mixtral": mistral.MIXTRAL,
    "phi3": phi3.PHI3,
    "qwen2": qwen2.QWEN2,
    "qwen3": qwen3.QWEN3,
    "qwen3_5_moe_text": qwen3_5.QWEN3_5_MOE,
    "qwen3_5_text": qwen3_5.QWEN3_5,
    "qwen3_moe": qwen3.QWEN3_MOE,
    "smollm3": smollm3.SMOLLM3,
}
"""By the `model_type` of a transformers config, or of its text part."""

RWKV_VERSIONS: Final[Mapping[str, RwkvVersion]] = {
    "4": rwkv4.RWKV4,
    "6": rwkv6.RWKV6,
    "7": rwkv7.RWKV7,
}
