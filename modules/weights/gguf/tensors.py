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
_NAME: Final = re.compile(r"(?:blk\.(?P<layer>0|[1-9][0-9]{0,8})\.)?(?P<module>\w+)\.(?P<part>weight|bias)")


class Architecture(NamedTuple):
    """How llama.cpp stores a family."""

    modules: tuple[str, ...] = _LAYER
    """Those of each layer."""
    biased: tuple[str, ...] = ()
    """The modules that may have a bias."""
    optional: tuple[str, ...] = (HEAD,)
    """The tensors outside the layers that may be absent."""
    interleaves_rope: bool = False
    """Whether the rows of Q and K are reordered, so that RoPE rotates neighbours and not a head's two halves."""


ARCHITECTURES: Final[Mapping[str, Architecture]] = {
    "llama": Architecture(biased=(*ATTENTION, *MLP), optional=(HEAD, ROPE_FACTORS), interleaves_rope=True),
    "qwen2": Architecture(biased=_QKV),
    "qwen3": Architecture(modules=(*_LAYER, "attn_q_norm", "attn_k_norm"), biased=ATTENTION),
}
"""By `general.architecture`, which for these is also transformers' `model_type`. Mistral's files say "llama"."""

_REQUIRED: Final = ("token_embd.weight", "output_norm.weight")
_MODULES: Final[Mapping[str, tuple[str, tuple[str, ...]]]] = {  # transformers' name, and the weight's dimensions
    "token_embd": ("model.embed_tokens", ("tokens", "width")),
    "output_norm": ("model.norm", ("width",)),
    "output": ("lm_head", ("tokens", "width")),
    "rope_freqs": ("rope_freqs", ("pairs",)),
    "attn_norm": ("input_layernorm", ("width",)),
    "attn_q": ("self_attn.q_proj", ("queries", "width")),
    "attn_k": ("self_attn.k_proj", ("keys", "width")),
    "attn_v": ("self_attn.v_proj", ("keys", "width")),
    "attn_output": ("self_attn.o_proj", ("width", "queries")),
    "attn_q_norm": ("self_attn.q_norm", ("head",)),
    "attn_k_norm": ("self_attn.k_norm", ("head",)),
    "ffn_norm": ("post_attention_layernorm", ("width",)),
    "ffn_gate": ("mlp.gate_proj", ("inner", "width")),
    "ffn_up": ("mlp.up_proj", ("inner", "width")),
    "ffn_down": ("mlp.down_proj", ("width", "inner")),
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


def require_shapes(file: GgufFile, config: Any) -> None:
    """Raise unless the tensors are those of the config, before anything of the config's sizes is allocated."""
    layers, modules = config.num_hidden_layers, ARCHITECTURES[config.model_type].modules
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
    }
    for name, tensor in file.tensors.items():
        layer, module, part = _split(name)
        if layer and int(layer) >= layers:
            raise damaged(file.path, f"it has {name}, and claims only {layers} layers")
        shape = tuple(sizes[dimension] for dimension in _MODULES[module][1])[: 1 if part == "bias" else None]
        if tensor.shape != shape:
            raise damaged(file.path, f"{name} has the shape {tensor.shape}, and its metadata calls for {shape}")


def canonical_name(name: str) -> str:
    """Return transformers' name for a known tensor."""
    layer, module, part = _split(name)
    return f"model.layers.{layer}.{_MODULES[module][0]}.{part}" if layer else f"{_MODULES[module][0]}.{part}"


def _split(name: str) -> tuple[str, ...]:
    """Return a name's layer, module and part. Those that it does not have are empty."""
    match = _NAME.fullmatch(name)
    return match.groups("") if match else ("", "", "")
