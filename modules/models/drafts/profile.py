"""What a model is, told from its config or its GGUF metadata, because file names are arbitrary."""

import json
from pathlib import Path
from typing import Final, NamedTuple

from modules.core.files import as_mapping, as_text, as_whole
from modules.weights.checkpoints.local import is_gguf
from modules.weights.gguf.header import read_header

_EXPERT_COUNTS: Final = ("num_experts", "num_local_experts", "n_routed_experts")
_OUTSIDE_EXPERTS: Final = 0.05  # about this share of a mixture of experts is read for every token


class Profile(NamedTuple):
    architecture: str = ""
    """As transformers or GGUF names it, without underscores."""
    layers: int = 0
    width: int = 0
    vocabulary: int = 0
    active_share: float = 1
    """The share of its weights that one pass reads."""
    has_template: bool = False
    is_coder: bool = False
    is_decoder: bool = True
    """False for embedding and encoder-decoder models."""
    has_mtp: bool = False
    """Whether it drafts with a multi-token-prediction layer of its own."""


def read_profile(path: Path) -> Profile:
    if is_gguf(path):
        return _from_gguf(path)
    return _from_config(path) if path.is_dir() else Profile("rwkv")


def _from_gguf(path: Path) -> Profile:
    metadata = read_header(path).metadata
    architecture = as_text(metadata.single("general.architecture"))

    def number(key: str) -> int:
        return as_whole(metadata.single(f"{architecture}.{key}")) or 0

    return Profile(
        architecture=architecture.replace("_", ""),
        layers=number("block_count"),
        width=number("embedding_length"),
        vocabulary=metadata.length("tokenizer.ggml.tokens"),
        active_share=_active_share(number("expert_used_count"), number("expert_count")),
        has_template="tokenizer.chat_template" in metadata,
        is_coder="coder" in f"{path.name} {metadata.single('general.name')}".lower(),
        is_decoder=not (number("pooling_type") or number("decoder_block_count")),
        has_mtp=number("nextn_predict_layers") > 0,
    )


def _from_config(folder: Path) -> Profile:
    config = as_mapping(json.loads((folder / "config.json").read_bytes()))
    config |= as_mapping(config.get("text_config"))

    def number(*keys: str) -> int:
        return max(as_whole(config.get(key)) or 0 for key in keys)

    in_config = any(b'"chat_template"' in path.read_bytes() for path in folder.glob("tokenizer_config.json"))
    name = folder.parents[1].name if folder.parent.name == "snapshots" else folder.name
    return Profile(
        architecture=as_text(config.get("model_type")).replace("_", ""),
        layers=number("num_hidden_layers"),
        width=number("hidden_size"),
        vocabulary=number("vocab_size"),
        active_share=_active_share(number("num_experts_per_tok"), number(*_EXPERT_COUNTS)),
        has_template=in_config or any(folder.glob("chat_template.*")),
        is_coder="coder" in name.lower(),
        is_decoder=not config.get("is_encoder_decoder"),
        has_mtp=number("mtp_num_hidden_layers") > 0 and "qwen3_5" in as_text(config.get("model_type")),
    )


def _active_share(used: int, experts: int) -> float:
    return min(used / experts + _OUTSIDE_EXPERTS, 1) if used > 0 and experts > 0 else 1
