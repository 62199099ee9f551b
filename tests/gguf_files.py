"""GGUF files made from transformers checkpoints, so that llama.cpp and Tokenloom can run the same weights."""

import json
import re

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "gemma3_text": "gemma3", "qwen3_moe": "qwen3moe"}
INTERLEAVED = ("llama", "granite", "granitemoe", "smollm3")


def convert(folder, path, type=Type.F16, metadata=None, tensors=None, **writer_options):
    """Write a model of a tuned family, and return the path of its first part.

    `type` is that of the matrices, or a function from their names to it. `metadata` and `tensors` are put over what
    would be written, and None removes an entry.
    """
    config = json.loads((folder / "config.json").read_bytes())
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"])
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    stored = _describe_network(writer, config, head_size)
    _describe_tokenizer(writer, folder, config)
    if isinstance(type, Type):
        writer.add_file_type(gguf.LlamaFileType[f"{'ALL' if type == Type.F32 else 'MOSTLY'}_{type.name}"])
    for key, value in (metadata or {}).items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    [number] = (number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config["num_hidden_layers"])
    for name, tensor in _stack_experts(load_file(folder / "model.safetensors")).items():
        if architecture == "gemma3" and name.endswith("norm.weight"):
            tensor = tensor.float() + 1
        if architecture in INTERLEAVED and ("q_proj" in name or "k_proj" in name):
            # llama.cpp rotates neighbours, and transformers a head's halves.
            tensor = tensor.unflatten(0, (-1, 2, head_size // 2)).swapaxes(1, 2).flatten(0, 2)
        stored[names.get_name(name, try_suffixes=(".weight", ".bias"))] = tensor
    for name, tensor in (stored | (tensors or {})).items():
        if isinstance(tensor, tuple):  # raw blocks, and their type
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
        elif tensor is not None:
            own = Type.F32 if tensor.ndim == 1 or "gate_inp" in name else type if isinstance(type, Type) else type(name)
            writer.add_tensor(name, gguf.quantize(tensor.float().numpy(), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def _stack_experts(tensors):
    """Give each projection one tensor for all experts."""
    stacked, separate = {}, {}
    for name, tensor in tensors.items():
        if expert := re.fullmatch(r"(.*experts)\.(\d+)(\..*)", name):
            separate.setdefault(expert[1] + expert[3], {})[int(expert[2])] = tensor
        elif "input_linear" in name:
            for part, half in zip(("gate", "up"), tensor.chunk(2, dim=1), strict=True):
                stacked[name.replace("block_sparse_moe.input_linear", f"mlp.experts.{part}_proj")] = half
        else:
            stacked[name] = tensor
    return stacked | {name: torch.stack([parts[at] for at in sorted(parts)]) for name, parts in separate.items()}


def _describe_network(writer, config, head_size):
    """Returns the tensors that stand for a part of the config."""
    for add, key in [
        (writer.add_vocab_size, "vocab_size"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_expert_count, "num_local_experts"),
        (writer.add_expert_count, "num_experts"),
        (writer.add_expert_used_count, "num_experts_per_tok"),
        (writer.add_expert_feed_forward_length, "moe_intermediate_size"),
        (writer.add_attention_scale, "attention_multiplier"),
        (writer.add_embedding_scale, "embedding_multiplier"),
        (writer.add_residual_scale, "residual_multiplier"),
        (writer.add_logit_scale, "logits_scaling"),
    ]:
        if key in config:
            add(config[key])
    if writer.arch in ("gemma3", "phi3"):
        writer.add_sliding_window(config["sliding_window"] or 0)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    rope = config.get("rope_parameters") or {"rope_type": "default", "rope_theta": config["rope_theta"]}
    if "sliding_attention" in rope:
        writer.add_rope_freq_base_swa(rope["sliding_attention"]["rope_theta"])
        rope = rope["full_attention"]
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope["rope_type"] != "llama3":
        return {}
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    plain = rope["rope_theta"] ** -(torch.arange(0, head_size, 2) / head_size)
    return {"rope_freqs.weight": plain / ROPE_INIT_FUNCTIONS["llama3"](LlamaConfig(**config))[0]}


def _describe_tokenizer(writer, folder, config):
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    tokens = {number: token for token, number in tokenizer["model"]["vocab"].items()}
    types = dict.fromkeys(range(len(tokens)), gguf.TokenType.NORMAL)
    if tokenizer["model"].get("byte_fallback"):  # the random models'
        writer.add_tokenizer_model("llama")
        types |= {number: gguf.TokenType.BYTE for number, token in tokens.items() if token.startswith("<0x")}
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_merges(
            [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
        )
        writer.add_add_bos_token(False)
    types |= {token["id"]: gguf.TokenType.CONTROL for token in tokenizer["added_tokens"]}
    writer.add_token_list([tokens[number] for number in types])
    writer.add_token_types(list(types.values()))
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    if template := json.loads((folder / "tokenizer_config.json").read_bytes()).get("chat_template"):
        writer.add_chat_template(template)
