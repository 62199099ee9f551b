"""Whether a tuned forward computes what a GGUF file holds. None of this imports torch."""

from typing import Final

from modules.errors import ModelError
from modules.weights import layer_sizes
from modules.weights.gguf import rwkv_tensors
from modules.weights.gguf.architectures import LONG_ROPE_FACTORS
from modules.weights.gguf.config import architecture_of, head_size, read_config
from modules.weights.gguf.file import GgufFile
from modules.weights.gguf.header import damaged, shown
from modules.weights.gguf.hyperparameters import Hyperparameters
from modules.weights.gguf.tensors import unknown_tensor

# The keys that are honoured, and those that are harmless with one value. Any other might matter.
_KNOWN_KEYS: Final = frozenset(
    """attention.head_count attention.head_count_kv attention.key_length attention.layer_norm_rms_epsilon
    attention.value_length block_count context_length embedding_length feed_forward_length rope.dimension_count
    rope.freq_base rope.scale_linear rope.scaling.attn_factor rope.scaling.factor rope.scaling.finetuned
    rope.scaling.original_context_length rope.scaling.type rope.scaling.yarn_truncate vocab_size""".split()  # noqa: SIM905
)
_NEUTRAL_VALUES: Final = {
    "attention.causal": True,
    "expert_count": 0,
    "expert_used_count": 0,
    "pooling_type": 0,
    "rope.scaling.yarn_beta_fast": 32,
    "rope.scaling.yarn_beta_slow": 1,
    "rope.scaling.yarn_ext_factor": 1,
}
_ROPE_SCALINGS: Final = ("none", "linear", "yarn")
# On the general path, blocks stay packed where transformers converts tensors one by one, or where we know their names.
_PACKED_BY_TRANSFORMERS: Final = (
    "deci falcon gemma2 gemma3 llama nemotron phi3 qwen2 qwen2moe qwen3 qwen3moe stablelm starcoder2"
)
_PACKED_BY_OUR_NAMES: Final = (
    "gemma2 gemma3 gemma4 granite granitemoe llama qwen2 qwen3 qwen35 qwen35moe qwen3moe smollm3"
)


def unsupported_reason(file: GgufFile) -> str | None:
    """Return why no tuned forward is known to compute this model, or None if one is. Raises if it is damaged."""
    keys = Hyperparameters(file)
    _require_model(keys)
    if keys.architecture in rwkv_tensors.VERSIONS:
        return rwkv_tensors.unsupported_reason(keys)
    if not (architecture := architecture_of(file)):
        return f"the architecture {shown(keys.architecture)} has no tuned forward"
    if reason := keys.unknown_key({*_KNOWN_KEYS, *architecture.keys}, architecture.lists, _NEUTRAL_VALUES):
        return reason
    if tensor := unknown_tensor(file, architecture):
        return f"the tuned forward does not know the tensor {tensor}"
    scaling, has_factors = keys.get("rope.scaling.type", "none"), f"{LONG_ROPE_FACTORS[1]}.weight" in file.tensors
    if scaling not in _ROPE_SCALINGS and not (scaling == "longrope" and has_factors):
        return f"the tuned forward does not know {shown(scaling)} RoPE"
    if keys.architecture == "granite" and not keys.get("rope.scaling.finetuned", True):  # llama.cpp's switch for it
        return "the tuned forward does not know a Granite without RoPE"
    return _heads_reason(keys, architecture.has_partial_rope) or layer_sizes.unsupported_reason(read_config(file))


def has_own_names(file: GgufFile) -> bool:
    """Whether our reading of the file has the config and the names that transformers' model of it takes."""
    return Hyperparameters(file).architecture in _PACKED_BY_OUR_NAMES.split() and not unsupported_reason(file)


def stays_packed(file: GgufFile) -> bool:
    """Whether the general path keeps this file's blocks as they are, on a CPU."""
    keys = Hyperparameters(file)
    if has_own_names(file):
        return True
    sizes = (keys.get(key, 0) for key in ("expert_feed_forward_length", "feed_forward_length", "embedding_length"))
    has_odd_experts = keys.get("expert_count") and any(
        not isinstance(size, int) or size % layer_sizes.ROWS for size in sizes
    )
    return keys.architecture in _PACKED_BY_TRANSFORMERS.split() and not has_odd_experts


def _heads_reason(keys: Hyperparameters, may_be_partial: bool) -> str | None:
    for suffix in ("", "_swa"):
        size = keys.count(f"attention.key_length{suffix}", head_size(keys))
        for key in (f"rope.dimension_count{suffix}", f"attention.value_length{suffix}"):
            own = keys.count(key, size)
            if own % 2 or own > size or (own < size and not (may_be_partial and key.startswith("rope"))):
                return f"the tuned forward needs heads of an even size, and a {keys.architecture}.{key} that equals it"
    return None


def _require_model(keys: Hyperparameters) -> None:
    """Raise for a file that no runner could generate text with."""
    file, layers = keys.file, keys.get("block_count")
    kind = file.metadata.single("general.type", "model")
    if kind in ("adapter", "imatrix", "mmproj", "projector") or keys.architecture == "clip":
        raise ModelError(f"{file.path.name} is not a language model, but a model's adapter, projector or statistics.")
    if not file.tensors:
        raise ModelError(f"{file.path.name} holds no weights.")
    if isinstance(layers, int | float) and layers > len(file.tensors):  # transformers would build them all
        raise damaged(file.path, f"it claims {layers:,} layers, and has {len(file.tensors):,} tensors")
