"""The config that a decoder's GGUF metadata stands for, in transformers' terms. None of this imports torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final

from modules.weights.gguf.architectures import ARCHITECTURES, ATTENTION, HEAD, MIXTRAL, MLP, Architecture
from modules.weights.gguf.file import GgufFile
from modules.weights.gguf.header import damaged
from modules.weights.gguf.hyperparameters import Hyperparameters
from modules.weights.gguf.tensors import has_bias, has_module, require_shapes

# llama.cpp's code, and not the file, has what the 27B models scale their scores by.
_GEMMA_27B: Final = (("gemma2", 46), ("gemma3", 62))
_GEMMA_2_DEFAULTS: Final = {
    "attention.sliding_window": 4096,
    "attn_logit_softcapping": 50,
    "final_logit_softcapping": 30,
}


@dataclass(frozen=True, kw_only=True)
class GgufConfig:
    """The fields of a transformers config that the tuned forwards read."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    max_position_embeddings: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    mlp_bias: bool
    layer_types: Sequence[str]
    per_layer_config: Sequence["GgufConfig"] = ()
    is_heterogeneous: bool = True
    # Attention
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rotary_size: int
    rope_parameters: Mapping[str, Any]
    attention_bias: bool
    sliding_window: int | None
    no_rope_layers: Sequence[int]
    # Gemma
    query_pre_attn_scalar: float
    attn_logit_softcapping: float
    final_logit_softcapping: float
    num_kv_shared_layers: int
    hidden_size_per_layer_input: int
    attention_k_eq_v: bool = False
    use_double_wide_mlp: bool = False
    # Granite
    attention_multiplier: float | None
    embedding_multiplier: float
    residual_multiplier: float
    logits_scaling: float
    # Experts
    num_local_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    shared_expert_intermediate_size: int
    norm_topk_prob: bool = True
    mlp_only_layers: Sequence[int] = ()
    decoder_sparse_step: int = 1
    swiglu_alpha: float = 1.702
    swiglu_limit: float = 7
    # Hybrids
    linear_conv_kernel_dim: int
    linear_key_head_dim: int
    linear_value_head_dim: int
    linear_num_key_heads: int
    linear_num_value_heads: int
    tiles_value_heads: bool = True
    conv_L_cache: int
    use_attention_gate: bool
    use_sandwich_norm: bool


def architecture_of(file: GgufFile) -> Architecture | None:
    name = Hyperparameters(file).architecture
    return MIXTRAL if name == "llama" and "blk.0.ffn_gate_inp.weight" in file.tensors else ARCHITECTURES.get(name)


def head_size(keys: Hyperparameters) -> int:
    return keys.count("attention.key_length", keys.count("embedding_length") // keys.count("attention.head_count"))


def read_config(file: GgufFile) -> GgufConfig:
    """Return the config of a decoder that has a tuned forward. Raises if its tensors disagree."""
    keys, architecture = Hyperparameters(file), architecture_of(file)
    assert architecture
    common = _common_config(keys, architecture)
    config = replace(common, per_layer_config=_layer_configs(keys, common))
    for own in config.per_layer_config:
        if own.num_attention_heads % own.num_key_value_heads:
            raise damaged(
                file.path, f"its {own.num_attention_heads} heads cannot share {own.num_key_value_heads} KV heads"
            )
    if config.linear_num_value_heads % max(config.linear_num_key_heads, 1):
        raise damaged(file.path, "the heads of its linear attention cannot share their keys")
    if config.num_hidden_layers <= config.num_kv_shared_layers:
        raise damaged(file.path, "none of its layers has a cache")
    if not 0 < (tokens := file.metadata.length("tokenizer.ggml.tokens")) <= config.vocab_size:
        raise damaged(file.path, f"it has {tokens:,} tokens, and embeddings for {config.vocab_size:,}")
    require_shapes(file, architecture, config)
    return config


def _common_config(keys: Hyperparameters, architecture: Architecture) -> GgufConfig:
    file, blocks = keys.file, keys.count("block_count")
    heads, size = keys.count("attention.head_count"), head_size(keys)
    embedding, width = file.tensors.get("token_embd.weight"), keys.count("embedding_length")
    if not embedding or len(embedding.shape) != 2:
        raise damaged(file.path, "it has no embedding")
    defaults = _GEMMA_2_DEFAULTS if keys.architecture == "gemma2" else {}
    window = keys.optional_count("attention.sliding_window") or defaults.get("attention.sliding_window")
    caps = [keys.optional(key) or defaults.get(key, 0) for key in ("attn_logit_softcapping", "final_logit_softcapping")]
    expert_inner = keys.optional_count("expert_feed_forward_length")
    value_heads = keys.optional_count("ssm.time_step_rank")
    inner = max(keys.listed("feed_forward_length") or [keys.count("feed_forward_length", expert_inner or None)])
    return GgufConfig(
        model_type=architecture.model_type,
        vocab_size=embedding.shape[0],
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=blocks - keys.optional_count("nextn_predict_layers"),
        max_position_embeddings=keys.count("context_length"),
        rms_norm_eps=keys.positive("attention.layer_norm_rms_epsilon"),
        tie_word_embeddings=f"{HEAD}.weight" not in file.tensors,
        mlp_bias=has_bias(file, MLP),
        layer_types=_layer_types(keys, architecture.window_period if window else 0),
        num_attention_heads=heads,
        num_key_value_heads=max(
            keys.listed("attention.head_count_kv") or [keys.count("attention.head_count_kv", heads)]
        )
        or 1,
        head_dim=size,
        rotary_size=keys.count("rope.dimension_count", size),
        rope_parameters=_rope_parameters(keys, architecture),
        attention_bias=has_bias(file, ATTENTION),
        sliding_window=window,
        # Older files leave SmolLM3's pattern to llama.cpp, where every fourth layer has no RoPE.
        no_rope_layers=keys.listed("attention.rope_pattern") or [(at + 1) % 4 for at in range(blocks)],
        query_pre_attn_scalar=width // heads if (keys.architecture, blocks) in _GEMMA_27B else size,
        attn_logit_softcapping=caps[0],
        final_logit_softcapping=caps[1],
        num_kv_shared_layers=keys.optional_count("attention.shared_kv_layers"),
        hidden_size_per_layer_input=keys.optional_count("embedding_length_per_layer_input"),
        attention_multiplier=keys.optional("attention.scale") or None,
        embedding_multiplier=keys.optional("embedding_scale") or 1,
        residual_multiplier=keys.optional("residual_scale") or 1,
        logits_scaling=keys.optional("logit_scale") or 1,
        num_local_experts=keys.optional_count("expert_count"),
        num_experts_per_tok=keys.optional_count("expert_used_count"),
        moe_intermediate_size=expert_inner or inner,
        shared_expert_intermediate_size=keys.optional_count("expert_shared_feed_forward_length"),
        linear_conv_kernel_dim=keys.optional_count("ssm.conv_kernel"),
        linear_key_head_dim=keys.optional_count("ssm.state_size"),
        linear_value_head_dim=keys.optional_count("ssm.inner_size") // max(value_heads, 1),
        linear_num_key_heads=keys.count("ssm.group_count") if value_heads else 0,
        linear_num_value_heads=value_heads,
        conv_L_cache=keys.optional_count("shortconv.l_cache"),
        use_attention_gate=has_module(file, "attn_gate"),
        use_sandwich_norm=has_module(file, "post_ffw_norm"),
    )


def _layer_configs(keys: Hyperparameters, config: GgufConfig) -> list[GgufConfig]:
    kv_heads, inners, configs = keys.listed("attention.head_count_kv"), keys.listed("feed_forward_length"), []
    for at, kind in enumerate(config.layer_types):
        size = (
            keys.count("attention.key_length_swa", config.head_dim) if kind == "sliding_attention" else config.head_dim
        )
        own = replace(
            config,
            head_dim=size,
            num_key_value_heads=(kv_heads and kv_heads[at]) or config.num_key_value_heads,
            intermediate_size=inners[at] if inners else config.intermediate_size,
            attention_k_eq_v=f"blk.{at}.attn_v.weight" not in keys.file.tensors,
        )
        configs.append(own)
    return configs


def _layer_types(keys: Hyperparameters, window_period: int) -> list[str]:
    places, kv_heads = range(keys.count("block_count")), keys.listed("attention.head_count_kv")
    windows = keys.listed("attention.sliding_window_pattern") or [(at + 1) % (window_period or 1) for at in places]
    types = ["sliding_attention" if has_window else "full_attention" for has_window in windows]
    if "shortconv.l_cache" in keys and kv_heads:
        return [kind if heads else "conv" for kind, heads in zip(types, kv_heads, strict=True)]
    if "ssm.state_size" not in keys:
        return types
    period, layers = keys.count("full_attention_interval", 4), len(places) - keys.optional_count("nextn_predict_layers")
    recurrent = keys.listed("attention.recurrent_layers") or [at < layers and (at + 1) % period for at in places]
    return ["linear_attention" if is_recurrent else "full_attention" for is_recurrent in recurrent]


def _rope_parameters(keys: Hyperparameters, architecture: Architecture) -> dict[str, Any]:
    """Return RoPE's parameters, with llama.cpp's defaults. There a factor of 0 means none."""
    scaling, size = keys.get("rope.scaling.type", "linear"), head_size(keys)
    key = "rope.scaling.factor" if "rope.scaling.factor" in keys else "rope.scale_linear"
    if (base := keys.positive("rope.freq_base", 10_000)) <= 1:
        raise damaged(keys.file.path, f"its rope.freq_base is {base:g}")
    parameters = {
        "rope_type": "gguf",
        "rope_theta": base,
        "partial_rotary_factor": (keys.count("rope.dimension_count", size) + 0.5) / size,  # it is rounded down
        "factor": (keys.optional(key) if scaling != "none" else 0) or 1.0,
        "attention_factor": keys.positive("rope.scaling.attn_factor", 1),
        "original_max_position_embeddings": keys.count(
            "rope.scaling.original_context_length", keys.count("context_length")
        ),
        "yarn": scaling == "yarn",
        "truncate": bool(keys.get("rope.scaling.yarn_truncate", keys.architecture != "gpt-oss")),
        "mscale_all_dim": keys.optional("rope.scaling.yarn_log_multiplier"),
        "llama_4_scaling_beta": keys.optional("attention.temperature_scale"),
    }
    if "rope.freq_base_swa" not in architecture.keys or keys.architecture == "gemma2":
        return parameters
    sliding = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base_swa", 10_000)}
    return {"full_attention": parameters, "sliding_attention": sliding}
