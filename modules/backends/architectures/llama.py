"""The Llama family's forward, written once over the op set: Llama 2 and 3, SmolLM, Mistral, and Qwen 2 and 3."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Final, NamedTuple

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from modules.backends.architectures.network import Network
from modules.backends.packer import Packer
from modules.kernels.ops import Batch, Extent, Rotary
from modules.weights.safetensors_reader import Weights

_FAMILY: Final = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen 2", "qwen3": "Qwen 3"}
_ROTARY_TYPES: Final = ("default", "dynamic", "linear", "llama3", "yarn")  # dynamic changes only past the context
_KNOWN_KEYS: Final = frozenset(
    """attention_bias head_dim hidden_act hidden_size intermediate_size layer_types max_position_embeddings
    max_window_layers mlp_bias model_type num_attention_heads num_hidden_layers num_key_value_heads rms_norm_eps
    rope_parameters rope_scaling rope_theta sliding_window tie_word_embeddings use_sliding_window vocab_size
    original_max_position_embeddings

    _name_or_path _attn_implementation_autoset architectures attention_dropout bos_token_id dtype eos_token_id
    initializer_range is_llama_config max_length pad_token_id pretraining_tp torch_dtype transformers.js_config
    transformers_version unsloth_fixed unsloth_version use_cache""".split()  # noqa: SIM905
)
_HEAD: Final = "lm_head.weight"
_KNOWN_WHEN_FALSE: Final = ("rope_interleaved", "use_mrope")


def obstacle(folder: Path, config: Any) -> str | None:
    """Why this forward might not compute what transformers does, if there is a reason."""
    if config.model_type not in _FAMILY:
        return f"{config.model_type} has no tuned forward"
    written = json.loads((folder / "config.json").read_bytes())
    known = _KNOWN_KEYS | {key for key in _KNOWN_WHEN_FALSE if not written.get(key)}
    if unknown := written.keys() - known:
        return f"the tuned forward does not know the config key {min(unknown)}"
    rotary = config.rope_parameters
    if rotary["rope_type"] not in _ROTARY_TYPES or rotary.get("partial_rotary_factor", 1) != 1:
        return f"the tuned forward does not know this {rotary['rope_type']} rotary embedding"
    return None if config.hidden_act == "silu" else f"the tuned forward does not know {config.hidden_act}"


class _Layer(NamedTuple):
    attention_norm: Any
    qkv: tuple[Any, Any]
    head_norms: Any
    window: int
    out: tuple[Any, Any]
    mlp_norm: Any
    gate_up: tuple[Any, Any]
    down: tuple[Any, Any]


class Llama(Network):
    _layers: list[_Layer]

    def __init__(self, config: Any, weights: Weights, packer: Packer) -> None:
        self.name, self.ops = _FAMILY[config.model_type], packer.ops
        self.vocabulary_size = config.vocab_size
        self.context_size: int = config.max_position_embeddings
        self._head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.cache_shape = (config.num_hidden_layers, config.num_key_value_heads, self._head_size)
        self._epsilon = float(config.rms_norm_eps)
        self._rotary = self._rotary_of(config)
        table = (config.vocab_size, config.hidden_size)
        embedding, head = (partial(weights.read, name, table) for name in ("model.embed_tokens.weight", _HEAD))
        self._embedding = self._head = packer.matrix("embedding", lambda: [embedding()], delicate=True)
        # Like transformers, keep a stored head that differs, although the config says that it is tied.
        if not config.tie_word_embeddings or (_HEAD in weights and not torch.equal(head(), embedding())):
            self._head = packer.matrix("head", lambda: [head()], delicate=True)
        self._layers = [self._load_layer(config, weights, packer, index) for index in range(config.num_hidden_layers)]
        self._norm = self.ops.array(weights.read("model.norm.weight", table[1:]))

    def plan(self, places: Sequence[Extent]) -> Any:
        return self.ops.plan(places, self._rotary)

    def forward(self, batch: Batch, pool: Any) -> Any:
        ops, epsilon, (tokens, wanted, plan) = self.ops, self._epsilon, batch
        x = ops.embed(self._embedding, tokens)
        for index, layer in enumerate(self._layers):
            qkv = ops.linear(ops.rms_norm(x, layer.attention_norm, epsilon), *layer.qkv)
            mixed = ops.attend(qkv, layer.head_norms, epsilon, layer.window, pool, index, plan)
            if layer is self._layers[-1]:  # no later layer needs the other rows
                x, mixed = x[wanted], mixed[wanted]
            ops.linear(mixed, *layer.out, onto=x)
            gated = ops.swiglu(ops.linear(ops.rms_norm(x, layer.mlp_norm, epsilon), *layer.gate_up))
            ops.linear(gated, *layer.down, onto=x)
        return ops.linear(ops.rms_norm(x, self._norm, epsilon), self._head)

    def _rotary_of(self, config: Any) -> Rotary:
        kind, base = config.rope_parameters["rope_type"], config.rope_parameters["rope_theta"]
        if kind != "default":
            return Rotary(*ROPE_INIT_FUNCTIONS[kind](config))
        return Rotary(1.0 / base ** (torch.arange(0, self._head_size, 2, dtype=torch.float32) / self._head_size), 1.0)

    def _load_layer(self, config: Any, weights: Weights, packer: Packer, index: int) -> _Layer:
        ops, prefix, kind = self.ops, f"model.layers.{index}", config.model_type
        width, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.num_attention_heads * self._head_size, config.num_key_value_heads * self._head_size

        def vector(sizes: dict[str, int]) -> Any:
            return ops.array(torch.cat([weights.read(f"{prefix}.{name}", (size,)) for name, size in sizes.items()]))

        def linear(part: str, columns: int, biased: bool, **rows: int) -> tuple[Any, Any]:
            names = {f"{part}.{name}_proj": count for name, count in rows.items()}
            matrix = packer.matrix(
                f"{prefix}.{min(names)}",
                lambda: [weights.read(f"{prefix}.{name}.weight", (count, columns)) for name, count in names.items()],
            )
            return matrix, vector({f"{name}.bias": count for name, count in names.items()}) if biased else None

        attention_bias = kind in ("llama", "qwen3") and config.attention_bias
        mlp_bias = kind == "llama" and config.mlp_bias
        slides = kind == "mistral" or (kind != "llama" and config.layer_types[index] == "sliding_attention")
        head_norms = {f"self_attn.{name}_norm.weight": self._head_size for name in "qk"}
        return _Layer(
            attention_norm=vector({"input_layernorm.weight": width}),
            qkv=linear("self_attn", width, attention_bias or kind == "qwen2", q=queries, k=keys, v=keys),
            head_norms=vector(head_norms) if kind == "qwen3" else None,
            window=(slides and config.sliding_window) or self.context_size,
            out=linear("self_attn", queries, attention_bias, o=width),
            mlp_norm=vector({"post_attention_layernorm.weight": width}),
            gate_up=linear("mlp", width, mlp_bias, gate=inner, up=inner),
            down=linear("mlp", inner, mlp_bias, down=width),
        )
