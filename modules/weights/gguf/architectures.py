"""How llama.cpp stores each tuned family of decoders: its tensors, and the metadata that it has beside the common."""

from collections.abc import Mapping
from typing import Final, NamedTuple

HEAD: Final = "output"
ROPE_FACTORS: Final = "rope_freqs"
"""What each of RoPE's frequencies is divided by."""
LONG_ROPE_FACTORS: Final = ("rope_factors_short", "rope_factors_long")

_QKV: Final = ("attn_q", "attn_k", "attn_v")
ATTENTION: Final = (*_QKV, "attn_output")
MLP: Final = ("ffn_gate", "ffn_up", "ffn_down")
_QK_NORMS: Final = ("attn_q_norm", "attn_k_norm")
_POST_NORMS: Final = ("post_attention_norm", "post_ffw_norm")
_EXPERTS: Final = ("ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
_LAYER: Final = ("attn_norm", *ATTENTION, "ffn_norm", *MLP)
_EXPERT_LAYER: Final = ("attn_norm", *ATTENTION, "ffn_norm", *_EXPERTS)
_EXPERT_KEYS: Final = ("expert_count", "expert_used_count", "expert_feed_forward_length")
_WINDOW_KEYS: Final = ("attention.sliding_window", "rope.freq_base_swa")
_GRANITE_KEYS: Final = ("attention.scale", "embedding_scale", "logit_scale", "residual_scale")

Module = tuple[str, tuple[str, ...]]
"""A canonical name, and the dimensions of the weight."""


class Architecture(NamedTuple):
    """A tensor is named by its module if it is that one's weight or bias, and otherwise in full."""

    model_type: str
    """transformers' name for it."""
    modules: tuple[str, ...] = _LAYER
    """Those of each layer."""
    sometimes: tuple[str, ...] = ()
    """Those that only some layers or some models have."""
    biased: tuple[str, ...] = ()
    """The modules that may have a bias."""
    optional: tuple[str, ...] = (HEAD,)
    """The modules outside the layers that may be absent."""
    final_norm: str = "output_norm"
    interleaves_rope: bool = False
    """Whether the rows of Q and K are reordered, so that RoPE rotates neighbours and not a head's two halves."""
    has_partial_rope: bool = False
    keys: tuple[str, ...] = ()
    """The metadata that it honours beside the common keys."""
    lists: tuple[str, ...] = ()
    """The metadata that may be a list."""
    window_period: int = 0
    """Each layer has the sliding window but the last of so many. llama.cpp's code has this, and not the file."""
    renamed: Mapping[str, Module] = {}
    """The modules that mean something else than in other families."""
    norm_offset: float = 0
    """What the converter has added to the weights of its norms."""


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


_GEMMA2: Final = Architecture(
    "gemma2",
    modules=(*_LAYER, *_POST_NORMS),
    keys=(*_WINDOW_KEYS, "attn_logit_softcapping", "final_logit_softcapping"),
    window_period=2,
    renamed={"ffn_norm": ("pre_feedforward_layernorm", ("width",))},
    norm_offset=1,
)
_QWEN3_5: Final = Architecture(
    "qwen3_5_text",
    modules=("attn_norm", "post_attention_norm", *MLP),
    sometimes=(
        *ATTENTION,
        *_QK_NORMS,
        *_names("""attn_qkv attn_gate attn_qkv_gate ssm_a ssm_alpha ssm_beta ssm_beta_alpha ssm_conv1d ssm_dt.bias
        ssm_norm ssm_out nextn.eh_proj nextn.embed_tokens nextn.enorm nextn.hnorm nextn.shared_head_head
        nextn.shared_head_norm"""),
    ),
    has_partial_rope=True,
    keys=_names("""full_attention_interval nextn_predict_layers ssm.conv_kernel ssm.group_count ssm.inner_size
    ssm.state_size ssm.time_step_rank"""),
    lists=("attention.recurrent_layers", "rope.dimension_sections"),  # for text, all sections have one position
    renamed={"attn_qkv": ("linear_attn.in_proj_qkv", ("channels", "width"))},
    norm_offset=1,
)
_LFM2: Final = Architecture(
    "lfm2",
    modules=("attn_norm", "ffn_norm", *MLP),
    sometimes=(*ATTENTION, *_QK_NORMS, "shortconv.conv", "shortconv.in_proj", "shortconv.out_proj"),
    final_norm="token_embd_norm",
    keys=("shortconv.l_cache",),
    lists=("attention.head_count_kv",),
    renamed={
        "attn_gate": ("self_attn.g_proj", ("heads", "width")),
        "ffn_norm": ("ffn_norm", ("width",)),
        "post_attention_norm": ("post_operator_norm", ("width",)),
        "post_ffw_norm": ("post_ffn_norm", ("width",)),
    },
)

ARCHITECTURES: Final[Mapping[str, Architecture]] = {
    "gemma2": _GEMMA2,
    "gemma3": _GEMMA2._replace(
        model_type="gemma3_text",
        modules=(*_GEMMA2.modules, *_QK_NORMS),
        keys=(*_WINDOW_KEYS, "final_logit_softcapping"),
        window_period=6,
    ),
    "gemma4": Architecture(
        "gemma4_text",
        modules=("attn_norm", "attn_q", "attn_q_norm", "attn_output", "ffn_norm", *MLP, *_POST_NORMS),
        sometimes=(
            *_EXPERTS,
            *_names("""attn_k attn_k_norm attn_v ffn_down_exps.scale ffn_gate_inp.scale ffn_gate_up_exps inp_gate
            layer_output_scale.weight post_ffw_norm_1 post_ffw_norm_2 post_norm pre_ffw_norm_2 proj"""),
        ),
        optional=(HEAD, ROPE_FACTORS, "per_layer_model_proj", "per_layer_proj_norm", "per_layer_token_embd"),
        keys=(
            *_WINDOW_KEYS,
            *_EXPERT_KEYS,
            *_names("""attention.key_length_swa attention.shared_kv_layers attention.value_length_swa
            embedding_length_per_layer_input final_logit_softcapping rope.dimension_count_swa"""),
        ),
        lists=("attention.head_count_kv", "attention.sliding_window_pattern", "feed_forward_length"),
        renamed=_GEMMA2.renamed,
    ),
    "gpt-oss": Architecture(
        "gpt_oss",
        modules=("attn_norm", *ATTENTION, "attn_sinks.weight", "post_attention_norm", *_EXPERTS),
        biased=(*ATTENTION, *_EXPERTS),
        keys=("attention.sliding_window", *_EXPERT_KEYS),
        window_period=2,
    ),
    "granite": Architecture("granite", biased=(*ATTENTION, *MLP), interleaves_rope=True, keys=_GRANITE_KEYS),
    "granitemoe": Architecture(
        "granitemoe", _EXPERT_LAYER, biased=ATTENTION, interleaves_rope=True, keys=(*_GRANITE_KEYS, *_EXPERT_KEYS)
    ),
    "lfm2": _LFM2,
    "lfm3": _LFM2._replace(
        model_type="lfm3",
        sometimes=(*_LFM2.sometimes, *_POST_NORMS, "attn_gate"),
        optional=(HEAD, ROPE_FACTORS),
        final_norm="output_norm",
        keys=(*_LFM2.keys, *_WINDOW_KEYS),
        lists=(*_LFM2.lists, "attention.sliding_window_pattern"),
    ),
    "llama": Architecture("llama", biased=(*ATTENTION, *MLP), optional=(HEAD, ROPE_FACTORS), interleaves_rope=True),
    "mistral3": Architecture(
        "ministral3", interleaves_rope=True, keys=("attention.temperature_scale", "rope.scaling.yarn_log_multiplier")
    ),
    "phi3": Architecture(
        "phi3",
        modules=("attn_norm", "attn_qkv", "attn_output", "ffn_norm", "ffn_up", "ffn_down"),
        optional=(HEAD, *LONG_ROPE_FACTORS),
        has_partial_rope=True,
        keys=("attention.sliding_window",),
        renamed={"ffn_up": ("mlp.gate_up_proj", ("gates and values", "width"))},
    ),
    "qwen2": Architecture("qwen2", biased=_QKV),
    "qwen3": Architecture("qwen3", (*_LAYER, *_QK_NORMS), biased=ATTENTION),
    "qwen35": _QWEN3_5,
    "qwen35moe": _QWEN3_5._replace(
        model_type="qwen3_5_moe_text",
        modules=_names("attn_norm post_attention_norm ffn_gate_inp_shexp ffn_gate_shexp ffn_up_shexp ffn_down_shexp"),
        sometimes=(*_QWEN3_5.sometimes, *_EXPERTS, "ffn_gate_up_exps"),
        keys=(*_QWEN3_5.keys, *_EXPERT_KEYS, "expert_shared_feed_forward_length"),
    ),
    "qwen3moe": Architecture("qwen3_moe", (*_EXPERT_LAYER, *_QK_NORMS), keys=_EXPERT_KEYS),
    "smollm3": Architecture("smollm3", interleaves_rope=True, lists=("attention.rope_pattern",)),
}
"""By `general.architecture`. The files of Mixtral and of Mistral before 3 say "llama"."""
MIXTRAL: Final = Architecture("mixtral", _EXPERT_LAYER, interleaves_rope=True, keys=_EXPERT_KEYS)
