"""What llama.cpp's converter writes for a transformers config."""

import math

import torch

KEYS = {
    "vocab_size": "vocab_size",
    "max_position_embeddings": "context_length",
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "norm_eps": "attention.layer_norm_rms_epsilon",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "conv_L_cache": "shortconv.l_cache",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}


def describe_network(config, architecture, head_size, has_mtp):
    """Return the metadata under the architecture, and the tensors that stand for a part of the config."""
    values = {own: config[key] for key, own in KEYS.items() if config.get(key) is not None}
    values |= {"attention.key_length": head_size, "attention.value_length": head_size}
    types = config.get("layer_types") or ()
    if architecture in ("gemma2", "gemma3", "gemma4", "gpt-oss", "lfm3", "phi3"):
        values["attention.sliding_window"] = config["sliding_window"] or 0
    if architecture in ("gemma4", "lfm3"):
        values["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in types]
    if architecture == "gpt-oss":
        values["expert_feed_forward_length"] = config["intermediate_size"]
    if "conv" in types:
        values["attention.head_count_kv"] = [0 if kind == "conv" else config["num_key_value_heads"] for kind in types]
    if config.get("block_auto_adjust_ff_dim"):
        values["feed_forward_length"] = config["intermediate_size"] * 2 // 3
    if "linear_attention" in types:
        values["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        values["attention.recurrent_layers"] = [kind == "linear_attention" for kind in types] + [False] * has_mtp
        values["full_attention_interval"] = types.index("full_attention") + 1
        values["rope.dimension_sections"] = [*config["rope_parameters"]["mrope_section"], 0]
    if has_mtp:
        values |= {"block_count": len(types) + 1, "nextn_predict_layers": 1}
    if architecture == "gemma4":
        values |= _sizes_by_layer(config)
    described, tensors = _describe_rope(config, values["attention.key_length"])
    return values | described, tensors


def _sizes_by_layer(config):
    overrides, layers = (
        {int(at): own for at, own in config["per_layer_config"].items()},
        range(config["num_hidden_layers"]),
    )
    size, first_shared = overrides[max(overrides)]["head_dim"], len(layers) - config["num_kv_shared_layers"]
    lengths = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    return {
        **dict.fromkeys(lengths, size),
        **{f"{key}_swa": config["head_dim"] for key in lengths},
        "attention.head_count_kv": [(config | overrides.get(at, {}))["num_key_value_heads"] for at in layers],
        "feed_forward_length": [
            config["intermediate_size"] * (2 if at >= first_shared and config["use_double_wide_mlp"] else 1)
            for at in layers
        ],
    }


def _describe_rope(config, head_size):
    rope, values = config.get("rope_parameters") or {"rope_type": "default", "rope_theta": config["rope_theta"]}, {}
    if "sliding_attention" in rope:
        values["rope.freq_base_swa"], rope = float(rope["sliding_attention"]["rope_theta"]), rope["full_attention"]
    kind, size = rope["rope_type"], int(head_size * rope.get("partial_rotary_factor", 1))
    values |= {
        "rope.freq_base": float(rope["rope_theta"]),
        "attention.temperature_scale": rope.get("llama_4_scaling_beta"),
        "rope.scaling.yarn_log_multiplier": rope.get("mscale_all_dim"),
        "rope.scaling.yarn_truncate": rope.get("truncate"),
    }
    if kind == "proportional":
        return values, {"rope_freqs.weight": torch.where(torch.arange(0, head_size, 2) < size, 1, 1e30)}
    if size < head_size:
        values["rope.dimension_count"] = size
    if kind in ("linear", "yarn"):
        values |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    if kind in ("longrope", "yarn"):
        values["rope.scaling.original_context_length"] = context = rope["original_max_position_embeddings"]
    if kind == "longrope":
        values["rope.scaling.attn_factor"] = math.log(config["max_position_embeddings"], context) ** 0.5
        return values, {
            f"rope_factors_{which}.weight": torch.tensor(rope[f"{which}_factor"]) for which in ("long", "short")
        }
    if kind != "llama3":
        return values, {}
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    plain = rope["rope_theta"] ** -(torch.arange(0, head_size, 2) / head_size)
    return values, {"rope_freqs.weight": plain / ROPE_INIT_FUNCTIONS["llama3"](LlamaConfig(**config))[0]}
