"""The tensors of RWKV 6 and 7 in a GGUF file, and their names in a `.pth` file. None of this imports torch."""

from collections.abc import Mapping
from math import prod
from typing import Final

from modules.weights.gguf.header import damaged, shown
from modules.weights.gguf.hyperparameters import Hyperparameters
from modules.weights.gguf.tensors import split_name

VERSIONS: Final = {"rwkv6": "6", "rwkv7": "7"}
FUSED_MIXES: Final = "time_mix_lerp_fused"
MIXES: Final = {"6": [f"att.time_maa_{name}" for name in "wkvrg"], "7": [f"att.x_{name}" for name in "rwkvag"]}
"""The rows of the fused mixes."""

_KEYS: Final = """attention.decay_lora_rank attention.gate_lora_rank attention.iclr_lora_rank
attention.value_residual_mix_lora_rank attention.layer_norm_epsilon block_count context_length embedding_length
feed_forward_length rescale_every_n_layers time_decay_extra_dim time_mix_extra_dim wkv.head_size""".split()  # noqa: SIM905
_NEUTRAL_VALUES: Final = {"attention.head_count": 0, "token_shift_count": 2}
_EPSILON: Final = 1e-5

# For each module: its name in a `.pth` file, and its kind. "down" and "up" are the halves of a low-rank projection.
_OUTER: Final = {
    "token_embd": ("emb", "table"),
    "token_embd_norm": ("blocks.0.ln0", "norm"),
    "output_norm": ("ln_out", "norm"),
    "output": ("head", "table"),
}
_COMMON: Final = {
    "attn_norm": ("ln1", "norm"),
    "attn_norm_2": ("ln2", "norm"),
    "time_mix_ln": ("att.ln_x", "norm"),
    FUSED_MIXES: (FUSED_MIXES, "mixes"),
    **{f"time_mix_{name}": (f"att.{name}", "square") for name in ("key", "value", "receptance", "output")},
    "channel_mix_key": ("ffn.key", "widening"),
    "channel_mix_value": ("ffn.value", "narrowing"),
}
_LAYERS: Final[Mapping[str, Mapping[str, tuple[str, str]]]] = {
    "6": {
        **_COMMON,
        **{f"time_mix_lerp_{name}": (f"att.time_maa_{name}", "vector") for name in "xwkvrg"},  # older files'
        **{f"channel_mix_lerp_{name}": (f"ffn.time_maa_{name}", "vector") for name in "kr"},
        "time_mix_w1": ("att.time_maa_w1", "down"),
        "time_mix_w2": ("att.time_maa_w2", "up"),
        "time_mix_decay_w1": ("att.time_decay_w1", "down"),
        "time_mix_decay_w2": ("att.time_decay_w2", "up"),
        "time_mix_decay": ("att.time_decay", "vector"),
        "time_mix_first": ("att.time_first", "vector"),
        "time_mix_gate": ("att.gate", "square"),
        "channel_mix_receptance": ("ffn.receptance", "square"),
    },
    "7": {
        **_COMMON,
        **{f"time_mix_{name}": (f"att.{name}", "vector") for name in ("w0", "a0", "v0", "k_k", "k_a", "r_k")},
        **{f"time_mix_{name}1": (f"att.{name}1", "down") for name in "wavg"},
        **{f"time_mix_{name}2": (f"att.{name}2", "up") for name in "wavg"},
        "channel_mix_lerp_k": ("ffn.x_k", "vector"),
    },
}


def describe(name: str, version: str) -> tuple[str, str] | None:
    """Return a tensor's name in a `.pth` file and its kind, or None if it is unknown."""
    layer, _, module, part = split_name(name)
    own, kind = (_LAYERS[version] if layer else _OUTER).get(module, ("", ""))
    if not own or not (part == ".weight" or (part == ".bias" and kind == "norm")):
        return None
    suffix = "" if kind in ("vector", "mixes", "down", "up") else part
    return f"blocks.{layer}.{own}{suffix}" if layer else own + suffix, kind


def unsupported_reason(keys: Hyperparameters) -> str | None:
    """Return why the tuned forward might not compute this file, or None if it does. Raises if it is damaged."""
    if reason := keys.unknown_key(_KEYS, (), _NEUTRAL_VALUES):
        return reason
    if abs(keys.positive("attention.layer_norm_epsilon", _EPSILON) / _EPSILON - 1) > 1e-3:
        return "the tuned forward does not know its layer norms' epsilon"
    file, version, width = keys.file, VERSIONS[keys.architecture], keys.count("embedding_length")
    if width % keys.count("wkv.head_size"):
        raise damaged(file.path, "its width is not whole heads")
    inner, tokens = keys.count("feed_forward_length"), file.metadata.length("tokenizer.ggml.tokens")
    matrices = {
        "table": (tokens, width),
        "square": (width, width),
        "widening": (inner, width),
        "narrowing": (width, inner),
    }
    for name, (shape, *_) in file.tensors.items():
        if not (described := describe(name, version)):
            return f"the tuned forward does not know the tensor {shown(name)}"
        fits = {
            "mixes": prod(shape) == width * len(MIXES[version]),
            "down": shape[1:] == (width,),
            "up": shape[-2:-1] == (width,),
            **dict.fromkeys(("norm", "vector"), prod(shape) == width),
            **{kind: shape == expected for kind, expected in matrices.items()},
        }
        if not fits[described[1]]:
            raise damaged(file.path, f"{name} has the shape {shape}, which its metadata does not call for")
    return None
