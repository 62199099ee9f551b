"""A small random model of each tuned family, with every feature that the family can have."""

import copy

from tests.small_models import random_transformer

WHOLE_PANELS = {"hidden_size": 64, "intermediate_size": 96}
MULTIPLIERS = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.3,
    "logits_scaling": 2.0,
}
GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
}
LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 64}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 8,
    "final_logit_softcapping": 5.0,
    "initializer_range": 0.1,
}
DELTA_NET = {
    "initializer_range": 0.1,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
    },
}
FAMILIES = {
    "smollm3": {"num_hidden_layers": 5},
    "phi3": {"sliding_window": 70},
    "granite": MULTIPLIERS | {"attention_bias": True, "mlp_bias": True},
    "gemma2": {
        "head_dim": 32,
        "query_pre_attn_scalar": 32,
        "attn_logit_softcapping": 3.0,
        "final_logit_softcapping": 5.0,
    },
    "gemma3_text": {
        "num_hidden_layers": 7,
        "head_dim": 32,
        "query_pre_attn_scalar": 32,
        "rope_parameters": GEMMA_ROPES,
    },
    "gemma4_text": GEMMA4
    | {
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "vocab_size_per_layer_input": 261,
        "hidden_size_per_layer_input": 32,
    },
    "gemma4-moe": GEMMA4
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    "ministral3": {
        "head_dim": 16,
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
    },
    "mixtral": {"num_local_experts": 5},
    "granitemoe": MULTIPLIERS | {"num_local_experts": 32, "num_experts_per_tok": 8},
    "qwen3_moe": {"num_experts": 40, "num_experts_per_tok": 3, "head_dim": 16, "norm_topk_prob": True},
    "gpt_oss": {
        "num_local_experts": 5,
        "head_dim": 16,
        "sliding_window": 8,
        "rope_parameters": YARN | {"truncate": False},
    },
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET
    | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
    "lfm2": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 32},
    "lfm3": {
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "sliding_attention"],
        "head_dim": 32,
        "sliding_window": 8,
    },
}


def random_model(folder, family, **config):
    model_type = family.replace("-moe", "_text")
    return random_transformer(folder, model_type, **WHOLE_PANELS | copy.deepcopy(FAMILIES[family]) | config)
