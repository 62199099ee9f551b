"""The tensors of a decoder in a GGUF file: their canonical names and their shapes."""

import re
from collections.abc import Container, Mapping
from typing import Any, Final

from modules.weights.gguf.architectures import Architecture, Module
from modules.weights.gguf.file import GgufFile
from modules.weights.gguf.header import damaged, shown

_NAME: Final = re.compile(
    r"(?:blk\.(?P<layer>0|[1-9][0-9]{0,8})\.)?(?P<own>(?P<module>.*?)(?P<part>\.weight|\.bias|))", re.DOTALL
)
_WIDTH: Final = ("width",)
_MODULES: Final[Mapping[str, Module]] = {
    "token_embd": ("model.embed_tokens", ("tokens", "width")),
    "token_embd_norm": ("model.norm", _WIDTH),
    "output_norm": ("model.norm", _WIDTH),
    "output": ("lm_head", ("tokens", "width")),
    "rope_freqs": ("rope_freqs", ("pairs",)),
    "rope_factors_long": ("rope_factors_long", ("pairs",)),
    "rope_factors_short": ("rope_factors_short", ("pairs",)),
    "per_layer_token_embd": ("model.embed_tokens_per_layer", ("tokens", "layer inputs")),
    "per_layer_model_proj": ("model.per_layer_model_projection", ("layer inputs", "width")),
    "per_layer_proj_norm": ("model.per_layer_projection_norm", ("layer input",)),
    # Attention
    "attn_norm": ("input_layernorm", _WIDTH),
    "attn_q": ("self_attn.q_proj", ("queries and gates", "width")),
    "attn_k": ("self_attn.k_proj", ("keys", "width")),
    "attn_v": ("self_attn.v_proj", ("keys", "width")),
    "attn_qkv": ("self_attn.qkv_proj", ("queries, keys and values", "width")),
    "attn_output": ("self_attn.o_proj", ("width", "queries")),
    "attn_q_norm": ("self_attn.q_norm", ("head",)),
    "attn_k_norm": ("self_attn.k_norm", ("head",)),
    "attn_sinks.weight": ("self_attn.sinks", ("heads",)),
    "post_attention_norm": ("post_attention_layernorm", _WIDTH),
    # Recurrences
    "attn_gate": ("linear_attn.in_proj_z", ("values", "width")),
    "attn_qkv_gate": ("linear_attn.in_proj_qkv_z", ("channels and values", "width")),
    "ssm_a": ("linear_attn.A_log", ("value heads",)),
    "ssm_alpha": ("linear_attn.in_proj_a", ("value heads", "width")),
    "ssm_beta": ("linear_attn.in_proj_b", ("value heads", "width")),
    "ssm_beta_alpha": ("linear_attn.in_proj_b_a", ("two for each value head", "width")),
    "ssm_conv1d": ("linear_attn.conv1d", ("channels", "taps")),
    "ssm_dt.bias": ("linear_attn.dt_bias", ("value heads",)),
    "ssm_norm": ("linear_attn.norm", ("value head",)),
    "ssm_out": ("linear_attn.out_proj", ("width", "values")),
    "shortconv.conv": ("conv.conv", ("width", "taps")),
    "shortconv.in_proj": ("conv.in_proj", ("three widths", "width")),
    "shortconv.out_proj": ("conv.out_proj", ("width", "width")),
    # MLPs and experts
    "ffn_norm": ("post_attention_layernorm", _WIDTH),
    "ffn_gate": ("mlp.gate_proj", ("inner", "width")),
    "ffn_up": ("mlp.up_proj", ("inner", "width")),
    "ffn_down": ("mlp.down_proj", ("width", "inner")),
    "post_ffw_norm": ("post_feedforward_layernorm", _WIDTH),
    "ffn_gate_inp": ("mlp.gate", ("experts", "width")),
    "ffn_gate_exps": ("mlp.experts.gate_proj", ("experts", "expert inner", "width")),
    "ffn_up_exps": ("mlp.experts.up_proj", ("experts", "expert inner", "width")),
    "ffn_gate_up_exps": ("mlp.experts.gate_up_proj", ("experts", "expert gates and values", "width")),
    "ffn_down_exps": ("mlp.experts.down_proj", ("experts", "width", "expert inner")),
    "ffn_gate_inp_shexp": ("mlp.shared_expert_gate", ("one", "width")),
    "ffn_gate_shexp": ("mlp.shared_expert.gate_proj", ("shared inner", "width")),
    "ffn_up_shexp": ("mlp.shared_expert.up_proj", ("shared inner", "width")),
    "ffn_down_shexp": ("mlp.shared_expert.down_proj", ("width", "shared inner")),
    # Gemma 4
    "ffn_gate_inp.scale": ("router.scale", _WIDTH),
    "ffn_down_exps.scale": ("router.per_expert_scale", ("experts",)),
    "pre_ffw_norm_2": ("pre_feedforward_layernorm_2", _WIDTH),
    "post_ffw_norm_1": ("post_feedforward_layernorm_1", _WIDTH),
    "post_ffw_norm_2": ("post_feedforward_layernorm_2", _WIDTH),
    "inp_gate": ("per_layer_input_gate", ("layer input", "width")),
    "proj": ("per_layer_projection", ("width", "layer input")),
    "post_norm": ("post_per_layer_input_norm", _WIDTH),
    "layer_output_scale.weight": ("layer_scalar", ("one",)),
    # Multi-token prediction
    "nextn.eh_proj": ("fc", ("width", "two widths")),
    "nextn.enorm": ("pre_fc_norm_embedding", _WIDTH),
    "nextn.hnorm": ("pre_fc_norm_hidden", _WIDTH),
    "nextn.shared_head_norm": ("norm", _WIDTH),
    "nextn.embed_tokens": ("embed_tokens", ("tokens", "width")),
    "nextn.shared_head_head": ("lm_head", ("tokens", "width")),
}


def unknown_tensor(file: GgufFile, architecture: Architecture) -> str | None:
    """Return the name of a tensor that this family's tuned forward would not use, as a message shows it."""
    in_layers = (*architecture.modules, *architecture.sometimes)
    for name in file.tensors:
        layer, own, module, part = split_name(name)
        weights = in_layers if layer else ("token_embd", architecture.final_norm, *architecture.optional)
        is_named_in_full = own in in_layers and (own == "ssm_a" or own.endswith((".bias", ".scale", ".weight")))
        if not (
            (layer and is_named_in_full)
            or module in {".weight": weights, ".bias": architecture.biased if layer else ()}.get(part, ())
        ):
            return shown(name)
    return None


def has_bias(file: GgufFile, modules: Container[str]) -> bool:
    return any(part == ".bias" and module in modules for *_, module, part in map(split_name, file.tensors))


def has_module(file: GgufFile, module: str) -> bool:
    return any(split_name(name)[2] == module for name in file.tensors)


def require_shapes(file: GgufFile, architecture: Architecture, config: Any) -> None:
    """Raise unless the tensors are those of the config, before anything of the config's sizes is allocated."""
    layers = len(config.per_layer_config)
    in_layers = (f"blk.{layer}.{module}" for layer in range(layers) for module in architecture.modules)
    for module in ("token_embd", architecture.final_norm, *in_layers):
        if (name := f"{module.removesuffix('.weight')}.weight") not in file.tensors:
            raise damaged(file.path, f"it lacks the tensor {name}")
    sizes = {"": _sizes(config), **{str(layer): _sizes(own) for layer, own in enumerate(config.per_layer_config)}}
    for name, tensor in file.tensors.items():
        if (layer := split_name(name)[0]) not in sizes:
            raise damaged(file.path, f"it has {name}, and claims only {layers} layers")
        shape = tuple(sizes[layer][dimension] for dimension in _describe(name, architecture)[1])
        if tensor.shape != shape and (1, *tensor.shape) != shape:
            raise damaged(file.path, f"{name} has the shape {tensor.shape}, and its metadata calls for {shape}")


def canonical_tensor(name: str, architecture: Architecture, config: Any) -> tuple[str, tuple[str, ...]]:
    """Return transformers' name for a known tensor, and its dimensions."""
    (layer, own, *_), (canonical, dimensions) = split_name(name), _describe(name, architecture)
    if not layer:
        return canonical, dimensions
    if (depth := int(layer) - config.num_hidden_layers) < 0:
        return f"model.layers.{layer}.{canonical}", dimensions
    prefix = "mtp" if own.startswith("nextn.") and not depth else f"mtp.layers.{depth}"
    return f"{prefix}.{canonical}", dimensions


def split_name(name: str) -> tuple[str, ...]:
    """Return a name's layer, the rest, and that as a module and a part with its dot. What it lacks is empty."""
    match = _NAME.fullmatch(name)
    assert match
    return match.groups("")


def _describe(name: str, architecture: Architecture) -> Module:
    _, own, module, part = split_name(name)
    if own in _MODULES:
        return _MODULES[own]
    canonical, dimensions = architecture.renamed.get(module) or _MODULES[module]
    return canonical + part, dimensions[:-1] if part == ".bias" else dimensions


def _sizes(config: Any) -> dict[str, int]:
    width = config.hidden_size
    queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    values = config.linear_num_value_heads * config.linear_value_head_dim
    channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + values
    return {
        "one": 1,
        "tokens": config.vocab_size,
        "width": width,
        "two widths": 2 * width,
        "three widths": 3 * width,
        "inner": config.intermediate_size,
        "gates and values": 2 * config.intermediate_size,
        "head": config.head_dim,
        "heads": config.num_attention_heads,
        "pairs": config.rotary_size // 2,
        "queries": queries,
        "queries and gates": 2 * queries if values else queries,  # only Qwen 3.5 has both gates and linear attention
        "keys": keys,
        "queries, keys and values": queries + 2 * keys,
        "experts": config.num_local_experts,
        "expert inner": config.moe_intermediate_size,
        "expert gates and values": 2 * config.moe_intermediate_size,
        "shared inner": config.shared_expert_intermediate_size,
        "layer input": config.hidden_size_per_layer_input,
        "layer inputs": config.hidden_size_per_layer_input * config.num_hidden_layers,
        "taps": config.conv_L_cache or config.linear_conv_kernel_dim,
        "value head": config.linear_value_head_dim,
        "value heads": config.linear_num_value_heads,
        "two for each value head": 2 * config.linear_num_value_heads,
        "values": values,
        "channels": channels,
        "channels and values": channels + values,
    }
