"""The tensors that llama.cpp stores for each tuned family: their names, their shapes, and transformers' names."""

import re
from collections.abc import Container, Mapping
from typing import Any, Final, NamedTuple

from modules.weights.gguf.file import GgufFile
from modules.weights.gguf.header import damaged, shown

HEAD: Final = "output.weight"
ROPE_FACTORS: Final = "rope_freqs.weight"
"""What Llama 3 divides each of RoPE's frequencies by."""

_QKV: Final = ("attn_q", "attn_k", "attn_v")
ATTENTION: Final = (*_QKV, "attn_output")
MLP: Final = ("ffn_gate", "ffn_up", "ffn_down")
_LAYER: Final = ("attn_norm", *ATTENTION, "ffn_norm", *MLP)
_EXPERTS: Final = ("ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
_EXPERT_LAYER: Final = ("attn_norm", *ATTENTION, "ffn_norm", *_EXPERTS)
_QK_NORMS: Final = ("attn_q_norm", "attn_k_norm")
_EXPERT_KEYS: Final = ("expert_count", "expert_used_count")
_GRANITE_KEYS: Final = ("attention.scale", "embedding_scale", "logit_scale", "residual_scale")
_NAME: Final = re.compile(r"(?:blk\.(?P<layer>0|[1-9][0-9]{0,8})\.)?(?P<module>\w+)\.(?P<part>weight|bias)")

_Module = tuple[str, tuple[str, ...]]
"""transformers' name for a module, and its weight's dimensions."""


class Architecture(NamedTuple):
    """How llama.cpp stores a family."""

    model_type: str
    """transformers' name for it."""
    modules: tuple[str, ...] = _LAYER
    """Those of each layer."""
    biased: tuple[str, ...] = ()
    """The modules that may have a bias."""
    optional: tuple[str, ...] = (HEAD,)
    """The tensors outside the layers that may be absent."""
    interleaves_rope: bool = False
    """Whether the rows of Q and K are reordered, so that RoPE rotates neighbours and not a head's two halves."""
    keys: tuple[str, ...] = ()
    """The metadata that it honours beside the common keys."""
    renamed: Mapping[str, _Module] = {}
    """The modules that mean something else than in other families."""
    norm_offset: float = 0
    """What the converter has added to the weights of its norms."""

    def module(self, name: str) -> _Module:
        return self.renamed.get(name) or _MODULES[name]


ARCHITECTURES: Final[Mapping[str, Architecture]] = {
    "gemma3": Architecture(
        "gemma3_text",
        modules=(*_LAYER, *_QK_NORMS, "post_attention_norm", "post_ffw_norm"),
        keys=("attention.sliding_window", "rope.freq_base_swa"),
        renamed={"ffn_norm": ("pre_feedforward_layernorm", ("width",))},
        norm_offset=1,
    ),
    "granite": Architecture("granite", biased=(*ATTENTION, *MLP), interleaves_rope=True, keys=_GRANITE_KEYS),
    "granitemoe": Architecture(
        "granitemoe", _EXPERT_LAYER, biased=ATTENTION, interleaves_rope=True, keys=(*_GRANITE_KEYS, *_EXPERT_KEYS)
    ),
    "llama": Architecture("llama", biased=(*ATTENTION, *MLP), optional=(HEAD, ROPE_FACTORS), interleaves_rope=True),
    "phi3": Architecture(
        "phi3",
        modules=("attn_norm", "attn_qkv", "attn_output", "ffn_norm", "ffn_up", "ffn_down"),
        keys=("attention.sliding_window",),
        renamed={"ffn_up": ("mlp.gate_up_proj", ("gates and values", "width"))},
    ),
    "qwen2": Architecture("qwen2", biased=_QKV),
    "qwen3": Architecture("qwen3", (*_LAYER, *_QK_NORMS), biased=ATTENTION),
    "qwen3moe": Architecture(
        "qwen3_moe", (*_EXPERT_LAYER, *_QK_NORMS), keys=(*_EXPERT_KEYS, "expert_feed_forward_length")
    ),
    "smollm3": Architecture("smollm3", interleaves_rope=True, keys=("attention.rope_pattern",)),
}
"""By `general.architecture`. Mistral's and Mixtral's files say "llama"."""
MIXTRAL: Final = Architecture("mixtral", _EXPERT_LAYER, interleaves_rope=True, keys=_EXPERT_KEYS)

_REQUIRED: Final = ("token_embd.weight", "output_norm.weight")
_MODULES: Final[Mapping[str, _Module]] = {
    "token_embd": ("model.embed_tokens", ("tokens", "width")),
    "output_norm": ("model.norm", ("width",)),
    "output": ("lm_head", ("tokens", "width")),
    "rope_freqs": ("rope_freqs", ("pairs",)),
    "attn_norm": ("input_layernorm", ("width",)),
    "attn_q": ("self_attn.q_proj", ("queries", "width")),
    "attn_k": ("self_attn.k_proj", ("keys", "width")),
    "attn_v": ("self_attn.v_proj", ("keys", "width")),
    "attn_qkv": ("self_attn.qkv_proj", ("queries, keys and values", "width")),
    "attn_output": ("self_attn.o_proj", ("width", "queries")),
    "attn_q_norm": ("self_attn.q_norm", ("head",)),
    "attn_k_norm": ("self_attn.k_norm", ("head",)),
    "ffn_norm": ("post_attention_layernorm", ("width",)),
    "ffn_gate": ("mlp.gate_proj", ("inner", "width")),
    "ffn_up": ("mlp.up_proj", ("inner", "width")),
    "ffn_down": ("mlp.down_proj", ("width", "inner")),
    "post_attention_norm": ("post_attention_layernorm", ("width",)),
    "post_ffw_norm": ("post_feedforward_layernorm", ("width",)),
    "ffn_gate_inp": ("mlp.gate", ("experts", "width")),
    "ffn_gate_exps": ("mlp.experts.gate_proj", ("experts", "expert inner", "width")),
    "ffn_up_exps": ("mlp.experts.up_proj", ("experts", "expert inner", "width")),
    "ffn_down_exps": ("mlp.experts.down_proj", ("experts", "width", "expert inner")),
}


def unknown_tensor(file: GgufFile, architecture: Architecture) -> str | None:
    """Return the name of a tensor that this family's tuned forward would not use, as a message shows it."""
    for name in file.tensors:
        layer, module, part = _split(name)
        in_layer = architecture.modules if part == "weight" else architecture.biased
        if not (module in in_layer if layer else name in (*_REQUIRED, *architecture.optional)):
            return shown(name)
    return None


def has_bias(file: GgufFile, modules: Container[str]) -> bool:
    return any(part == "bias" and module in modules for _, module, part in map(_split, file.tensors))


def require_shapes(file: GgufFile, architecture: Architecture, config: Any) -> None:
    """Raise unless the tensors are those of the config, before anything of the config's sizes is allocated."""
    layers, modules = config.num_hidden_layers, architecture.modules
    for name in (*_REQUIRED, *(f"blk.{layer}.{module}.weight" for layer in range(layers) for module in modules)):
        if name not in file.tensors:
            raise damaged(file.path, f"it lacks the tensor {name}")
    sizes = {
        "tokens": config.vocab_size,
        "width": config.hidden_size,
        "inner": config.intermediate_size,
        "head": config.head_dim,
        "pairs": config.head_dim // 2,
        "queries": config.num_attention_heads * config.head_dim,
        "keys": config.num_key_value_heads * config.head_dim,
        "queries, keys and values": (config.num_attention_heads + 2 * config.num_key_value_heads) * config.head_dim,
        "gates and values": 2 * config.intermediate_size,
        "experts": config.num_local_experts,
        "expert inner": config.moe_intermediate_size,
    }
    for name, tensor in file.tensors.items():
        layer, module, part = _split(name)
        if layer and int(layer) >= layers:
            raise damaged(file.path, f"it has {name}, and claims only {layers} layers")
        shape = tuple(sizes[dimension] for dimension in architecture.module(module)[1])[: 1 if part == "bias" else None]
        if tensor.shape != shape:
            raise damaged(file.path, f"{name} has the shape {tensor.shape}, and its metadata calls for {shape}")


def canonical_name(name: str, architecture: Architecture) -> str:
    """Return transformers' name for a known tensor."""
    layer, module, part = _split(name)
    own = f"{architecture.module(module)[0]}.{part}"
    return f"model.layers.{layer}.{own}" if layer else own


def _split(name: str) -> tuple[str, ...]:
    """Return a name's layer, module and part. Those that it does not have are empty."""
    match = _NAME.fullmatch(name)
    return match.groups("") if match else ("", "", "")
