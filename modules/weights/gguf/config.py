"""The config that a GGUF file's metadata stands for, in transformers' terms. None of this imports torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

from modules.errors import ModelError
from modules.weights.gguf.file import GgufFile
from modules.weights.gguf.header import damaged, shown
from modules.weights.gguf.tensors import (
    ARCHITECTURES,
    ATTENTION,
    HEAD,
    MIXTRAL,
    MLP,
    Architecture,
    has_bias,
    require_shapes,
    unknown_tensor,
)

# An architecture's keys that are honoured, and those that are harmless with one value. Any other might matter.
_KNOWN_KEYS: Final = frozenset(
    """attention.head_count attention.head_count_kv attention.key_length attention.layer_norm_rms_epsilon
    attention.value_length block_count context_length embedding_length feed_forward_length rope.dimension_count
    rope.freq_base rope.scale_linear rope.scaling.attn_factor rope.scaling.factor rope.scaling.finetuned
    rope.scaling.original_context_length rope.scaling.type vocab_size""".split()  # noqa: SIM905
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
# People who quantise models add notes under prefixes of their own. Only these change what llama.cpp computes.
_OTHER_PREFIXES: Final = ("prism.", "lilicorr.", "xielu.")
_ROPE_SCALINGS: Final = ("none", "linear", "yarn")
_ROPE_PATTERN: Final = "attention.rope_pattern"
_GEMMA_27B_LAYERS: Final = 62
_EXPERT_ROWS: Final = 32  # so that each expert is whole panels on any processor


@dataclass(frozen=True, kw_only=True)
class GgufConfig:
    """The fields of a transformers config that the tuned forwards read."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rms_norm_eps: float
    rope_parameters: Mapping[str, Any]
    attention_bias: bool
    mlp_bias: bool
    tie_word_embeddings: bool
    sliding_window: int | None
    layer_types: Sequence[str]
    no_rope_layers: Sequence[bool]
    query_pre_attn_scalar: float
    attention_multiplier: float | None
    embedding_multiplier: float
    residual_multiplier: float
    logits_scaling: float
    num_local_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    norm_topk_prob: bool = True
    mlp_only_layers: Sequence[int] = ()
    decoder_sparse_step: int = 1


def architecture_of(file: GgufFile) -> Architecture | None:
    name = _architecture(file)
    return MIXTRAL if name == "llama" and "blk.0.ffn_gate_inp.weight" in file.tensors else ARCHITECTURES.get(name)


def expert_sizes_reason(config: Any) -> str | None:
    """Return why the kernels cannot run a config's experts, or None if they can."""
    inner = getattr(config, "moe_intermediate_size", config.intermediate_size)
    if inner % _EXPERT_ROWS or config.hidden_size % _EXPERT_ROWS:
        return f"the tuned forward needs experts whose sizes are multiples of {_EXPERT_ROWS}"
    if not 0 < config.num_experts_per_tok <= config.num_local_experts:
        return f"it uses {config.num_experts_per_tok} of {config.num_local_experts} experts"
    return None


def unsupported_reason(file: GgufFile) -> str | None:
    """Return why no tuned forward is known to compute this model, or None if one is. Raises if it is no model."""
    _require_model(file)
    metadata, name = file.metadata, _architecture(file)
    if not (architecture := architecture_of(file)):
        return f"the architecture {shown(name)} has no tuned forward"
    for key in metadata:
        own = key.removeprefix(f"{name}.")
        is_neutral = own in _NEUTRAL_VALUES and metadata.single(key) == _NEUTRAL_VALUES[own]
        is_single = not metadata.length(key) or own == _ROPE_PATTERN  # a list has a value for each layer
        is_known = (own in _KNOWN_KEYS or own in architecture.keys) and is_single
        if key.startswith((f"{name}.", *_OTHER_PREFIXES)) and not (is_known or is_neutral):
            return f"the tuned forward does not know its {shown(key)}"
    if tensor := unknown_tensor(file, architecture):
        return f"the tuned forward does not know the tensor {tensor}"
    if (scaling := metadata.single(f"{name}.rope.scaling.type", "none")) not in _ROPE_SCALINGS:
        return f"the tuned forward does not know {shown(scaling)} RoPE"
    size = _head_size(file)
    for key in ("rope.dimension_count", "attention.value_length"):
        if _count(file, key, size) != size or size % 2:
            return f"the tuned forward needs heads of an even size, and a {name}.{key} that equals it"
    if name == "granite" and not metadata.single("granite.rope.scaling.finetuned", True):  # llama.cpp's switch for it
        return "the tuned forward does not know a Granite without RoPE"
    return expert_sizes_reason(read_config(file)) if "expert_count" in architecture.keys else None


def read_config(file: GgufFile) -> GgufConfig:
    """Return the config of a model for which `unsupported_reason` finds nothing. Raises if its tensors disagree."""
    heads, layers, architecture = (
        _count(file, "attention.head_count"),
        _count(file, "block_count"),
        architecture_of(file),
    )
    assert architecture
    width, inner = _count(file, "embedding_length"), _count(file, "feed_forward_length")
    window, is_gemma = _optional_count(file, "attention.sliding_window"), architecture.model_type == "gemma3_text"
    embedding = file.tensors.get("token_embd.weight")
    if not embedding or len(embedding.shape) != 2:
        raise damaged(file.path, "it has no embedding")
    config = GgufConfig(
        model_type=architecture.model_type,
        vocab_size=embedding.shape[0],
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=_count(file, "attention.head_count_kv", heads),
        head_dim=_head_size(file),
        max_position_embeddings=_count(file, "context_length"),
        rms_norm_eps=_positive(file, "attention.layer_norm_rms_epsilon"),
        rope_parameters=_ropes_by_layer_type(file) if is_gemma else _rope_parameters(file),
        attention_bias=has_bias(file, ATTENTION),
        mlp_bias=has_bias(file, MLP),
        tie_word_embeddings=HEAD not in file.tensors,
        sliding_window=window or None,
        # llama.cpp's code, and not the file, has Gemma 3's pattern of layers and its 27B's scale.
        layer_types=["sliding_attention" if window and (at + 1) % 6 else "full_attention" for at in range(layers)],
        no_rope_layers=_layers_with_rope(file, layers),
        query_pre_attn_scalar=width // heads if layers == _GEMMA_27B_LAYERS else _head_size(file),
        attention_multiplier=_optional(file, "attention.scale") or None,
        embedding_multiplier=_optional(file, "embedding_scale") or 1,
        residual_multiplier=_optional(file, "residual_scale") or 1,
        logits_scaling=_optional(file, "logit_scale") or 1,
        num_local_experts=_optional_count(file, "expert_count"),
        num_experts_per_tok=_optional_count(file, "expert_used_count"),
        moe_intermediate_size=_optional_count(file, "expert_feed_forward_length") or inner,
    )
    if heads % config.num_key_value_heads:
        raise damaged(file.path, f"its {heads} heads cannot share {config.num_key_value_heads} KV heads")
    if not 0 < (tokens := file.metadata.length("tokenizer.ggml.tokens")) <= config.vocab_size:
        raise damaged(file.path, f"it has {tokens:,} tokens, and embeddings for {config.vocab_size:,}")
    require_shapes(file, architecture, config)
    return config


def _require_model(file: GgufFile) -> None:
    """Raise for a file that no runner could generate text with."""
    kind, name = file.metadata.single("general.type", "model"), _architecture(file)
    if kind in ("adapter", "imatrix", "mmproj", "projector") or name == "clip":
        raise ModelError(f"{file.path.name} is not a language model, but a model's adapter, projector or statistics.")
    if not file.tensors:
        raise ModelError(f"{file.path.name} holds no weights.")
    layers = file.metadata.single(f"{name}.block_count")
    if isinstance(layers, int) and layers > len(file.tensors):  # transformers would build them all
        raise damaged(file.path, f"it claims {layers:,} layers, and has {len(file.tensors):,} tensors")


def _rope_parameters(file: GgufFile) -> dict[str, Any]:
    """Return RoPE's parameters, with llama.cpp's defaults. There a factor of 0 means none."""
    prefix, single = f"{_architecture(file)}.rope", file.metadata.single
    scaling = single(f"{prefix}.scaling.type", "linear")
    key = "scaling.factor" if f"{prefix}.scaling.factor" in file.metadata else "scale_linear"
    is_scaled = scaling != "none" and single(f"{prefix}.{key}")
    context, base = _count(file, "context_length"), _positive(file, "rope.freq_base", 10_000)
    if base <= 1:
        raise damaged(file.path, f"its rope.freq_base is {base:g}")
    return {
        "rope_type": "gguf",
        "rope_theta": base,
        "factor": _positive(file, f"rope.{key}") if is_scaled else 1.0,
        "attention_factor": _positive(file, "rope.scaling.attn_factor", 1),
        "yarn_context": _count(file, "rope.scaling.original_context_length", context) if scaling == "yarn" else None,
    }


def _layers_with_rope(file: GgufFile, layers: int) -> list[bool]:
    """Return SmolLM3's pattern. Older files leave it to llama.cpp, where every fourth layer has no RoPE."""
    key = f"{_architecture(file)}.{_ROPE_PATTERN}"
    if key not in file.metadata:
        return [(at + 1) % 4 != 0 for at in range(layers)]
    if file.metadata.length(key) != layers:
        raise damaged(file.path, f"its {_ROPE_PATTERN} is not one value for each layer")
    return list(map(bool, file.metadata[key]))


def _ropes_by_layer_type(file: GgufFile) -> dict[str, Any]:
    sliding = {"rope_type": "default", "rope_theta": _positive(file, "rope.freq_base_swa", 10_000)}
    return {"full_attention": _rope_parameters(file), "sliding_attention": sliding}


def _architecture(file: GgufFile) -> str:
    name = file.metadata.single("general.architecture")
    if not isinstance(name, str):
        raise damaged(file.path, "it names no architecture")
    return name


def _head_size(file: GgufFile) -> int:
    return _count(
        file, "attention.key_length", _count(file, "embedding_length") // _count(file, "attention.head_count")
    )


def _optional(file: GgufFile, key: str) -> float:
    """Return a value for which absence and 0 both mean none."""
    return _positive(file, key) if file.metadata.single(f"{_architecture(file)}.{key}") else 0


def _optional_count(file: GgufFile, key: str) -> int:
    return _count(file, key) if _optional(file, key) else 0


def _count(file: GgufFile, key: str, default: int | None = None) -> int:
    value = _positive(file, key, default)
    if value != int(value) or value >= 2**31:
        raise damaged(file.path, f"its {key} is {value:g}")
    return int(value)


def _positive(file: GgufFile, key: str, default: float | None = None) -> float:
    value = file.metadata.single(f"{_architecture(file)}.{key}", default)
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise damaged(file.path, f"it has no {key}" if value is None else f"its {key} is {shown(value)}")
    return float(value)
