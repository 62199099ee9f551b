"""GGUF files made from transformers checkpoints, so that llama.cpp and Tokenloom can run the same weights."""

import json
import re

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from tests.gguf_metadata import describe_network

ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "ministral3": "mistral3",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
}
INTERLEAVED = ("llama", "granite", "granitemoe", "mistral3", "smollm3")
SHIFTED_NORMS = ("gemma2", "gemma3", "qwen35", "qwen35moe")
ALWAYS_FLOAT32 = ("gate_inp", "conv1d", "conv.conv", ".bias")
NAMES = {  # those that the gguf package does not know
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "layer_scalar": "layer_output_scale.weight",
    "self_attn.sinks": "attn_sinks.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "self_attn.q_norm.weight": "attn_q_norm.weight",
    "self_attn.k_norm.weight": "attn_k_norm.weight",
    "self_attn.gate_proj.weight": "attn_gate.weight",
    "post_operator_norm.weight": "post_attention_norm.weight",
    "post_ffn_norm.weight": "post_ffw_norm.weight",
    "fc.weight": "nextn.eh_proj.weight",
    "pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "norm.weight": "nextn.shared_head_norm.weight",
}


def convert(folder, path, type=Type.F16, metadata=None, tensors=None, **writer_options):
    """Write a model of a tuned family, and return the path of its first part.

    `type` is that of the matrices, or a function from their names to it. `metadata` and `tensors` are put over what
    would be written, and None removes an entry.
    """
    config = json.loads((folder / "config.json").read_bytes())
    architecture, layers = ARCHITECTURES.get(config["model_type"], config["model_type"]), config["num_hidden_layers"]
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    weights = _stack_experts(load_file(folder / "model.safetensors"))
    described, stored = describe_network(config, architecture, head_size, has_mtp="mtp.fc.weight" in weights)
    _describe_tokenizer(writer, folder, config)
    if isinstance(type, Type):
        writer.add_file_type(gguf.LlamaFileType[f"{'ALL' if type == Type.F32 else 'MOSTLY'}_{type.name}"])
    add_metadata(writer, {f"{architecture}.{key}": value for key, value in described.items()})
    for key, value in (metadata or {}).items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    known = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture.replace("lfm3", "lfm2")], layers + 1)
    for name, tensor in weights.items():
        name = re.sub(r"^mtp\.(layers\.0\.)?", f"model.layers.{layers}.", name)
        layer, own = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.*)", name).groups()
        own = f"blk.{layer}.{NAMES[own]}" if layer and own in NAMES else names.get_name(name, (".weight", ".bias"))
        own = "output_norm.weight" if architecture == "lfm3" and own == "token_embd_norm.weight" else own
        if architecture in SHIFTED_NORMS and own.endswith("norm.weight") and "ssm_" not in own:
            tensor = tensor.float() + 1
        if architecture in INTERLEAVED and ("q_proj" in name or "k_proj" in name):
            # llama.cpp rotates neighbours, and transformers a head's halves.
            tensor = tensor.unflatten(0, (-1, 2, head_size // 2)).swapaxes(1, 2).flatten(0, 2)
        tensor = tensor.squeeze(1) if "conv" in own and tensor.ndim == 3 else tensor
        stored[own] = _tile_heads(name, tensor, config) if "linear_attn" in name else tensor
    return write(writer, path, stored | (tensors or {}), type)


def add_metadata(writer, values):
    for key, value in values.items():
        if isinstance(value, int) and not isinstance(value, bool):
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def write(writer, path, tensors, type):
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):  # raw blocks, and their type
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
        elif tensor is not None:
            is_float32 = tensor.ndim == 1 or any(part in name for part in ALWAYS_FLOAT32)
            own = Type.F32 if is_float32 else type if isinstance(type, Type) else type(name)
            values = tensor.to(torch.float16 if own == Type.F16 else torch.float32).contiguous().numpy()
            writer.add_tensor(name, gguf.quantize(values, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def _tile_heads(name, tensor, config):
    """Order the value heads of linear attention so that they take the key heads in turn."""
    heads, key_heads = config["linear_num_value_heads"], config["linear_num_key_heads"]
    if "norm" in name:
        return tensor
    tensor = -tensor.float().exp() if "A_log" in name else tensor.T if "out_proj" in name else tensor
    keys = 2 * key_heads * config["linear_key_head_dim"] if "qkv" in name or "conv1d" in name else 0
    values = tensor[keys:].unflatten(0, (key_heads, heads // key_heads, -1)).swapaxes(0, 1).flatten(0, 2)
    return values.T if "out_proj" in name else torch.cat([tensor[:keys], values])


def _stack_experts(tensors):
    """Give each projection one tensor for all experts."""
    stacked, separate = {}, {}
    for name, tensor in tensors.items():
        if expert := re.fullmatch(r"(.*experts)\.(\d+)(\..*)", name):
            separate.setdefault(expert[1] + expert[3], {})[int(expert[2])] = tensor
        elif "input_linear" in name:
            for part, half in zip(("gate", "up"), tensor.chunk(2, dim=1), strict=True):
                stacked[name.replace("block_sparse_moe.input_linear", f"mlp.experts.{part}_proj")] = half
        elif (own := re.fullmatch(r"(.*experts\.)(\w+)_proj(_bias)?", name)) and f"{own[1]}down_proj_bias" in tensors:
            parts = own[2].split("_")  # gpt-oss stores columns, in which the gate and up projections alternate
            for index, part in enumerate(parts):
                half = tensor[..., index :: len(parts)]
                stacked[f"{own[1]}{part}_proj.{'bias' if own[3] else 'weight'}"] = half if own[3] else half.mT
        else:
            stacked[name] = tensor
    return stacked | {name: torch.stack([parts[at] for at in sorted(parts)]) for name, parts in separate.items()}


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
    spare = range(len(types), config["vocab_size"]) if config.get("fills_vocabulary") else ()
    tokens |= {number: f"word{number}" for number in spare}
    types |= dict.fromkeys(spare, gguf.TokenType.NORMAL)
    writer.add_token_list([tokens[number] for number in types])
    writer.add_token_types(list(types.values()))
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    if template := json.loads((folder / "tokenizer_config.json").read_bytes()).get("chat_template"):
        writer.add_chat_template(template)


RWKV_NAMES = {
    r"emb\.weight": "token_embd.weight",
    r"head\.": "output.",
    r"ln_out": "output_norm",
    r"blocks\.0\.ln0": "token_embd_norm",
    r"blocks": "blk",
    r"ln1": "attn_norm",
    r"ln2": "attn_norm_2",
    r"att\.ln_x": "time_mix_ln",
    r"att\.time_faaaa": "time_mix_first",
    r"att\.time_maa_(w\d)": r"time_mix_\1",
    r"att\.(time_maa|x)_": "time_mix_lerp_",
    r"ffn\.(time_maa|x)_": "channel_mix_lerp_",
    r"att\.(time_)?": "time_mix_",
    r"ffn\.": "channel_mix_",
}


def convert_rwkv(source, path, version, type=Type.F32, halves_every=0):
    """Write an RWKV model with a token for each byte, and then for some texts that need escapes."""
    weights, stored = torch.load(source), {}
    (count, width), layers = weights["emb.weight"].shape, len({name.split(".")[1] for name in weights if "ln1" in name})
    for name, tensor in weights.items():
        for pattern, replacement in RWKV_NAMES.items():
            name = re.sub(pattern, replacement, name)
        if halves_every and re.search("mix_output|channel_mix_value", name):
            tensor = tensor / 2 ** (int(name.split(".")[1]) // halves_every)
        tensor = (
            tensor.mT if re.search(r"_[wavg][12]$", name) else tensor.flatten() if "r_k" in name else tensor.squeeze()
        )
        stored[name if name.endswith((".weight", ".bias")) else f"{name}.weight"] = tensor
    for layer in range(layers):
        mixes = [
            stored.pop(f"blk.{layer}.time_mix_lerp_{name}.weight") for name in {"6": "wkvrg", "7": "rwkvag"}[version]
        ]
        stored[f"blk.{layer}.time_mix_lerp_fused.weight"] = torch.stack(mixes)[:, None, None]
    ranks = ["decay", "iclr", "value_residual_mix", "gate"]
    sizes = {f"attention.{name}_lora_rank": 8 for name in ranks} if version == "7" else {}
    sizes |= {"time_mix_extra_dim": 8, "time_decay_extra_dim": 8} if version == "6" else {}
    sizes |= {"context_length": 1 << 20, "embedding_length": width, "block_count": layers, "attention.head_count": 0}
    sizes |= {"feed_forward_length": len(weights["blocks.0.ffn.key.weight"]), "wkv.head_size": width // 2}
    sizes |= {"attention.layer_norm_epsilon": 1e-5, "rescale_every_n_layers": halves_every or None}
    writer = gguf.GGUFWriter(path, f"rwkv{version}")
    add_metadata(writer, {f"rwkv{version}.{key}": value for key, value in sizes.items()})
    pieces = [*(bytes([byte]) for byte in range(256)), b"\n\n", "é'\\".encode()]
    writer.add_tokenizer_model("rwkv")
    padding = [f"[PAD{at}]" for at in range(len(pieces) + 1, count)]
    writer.add_token_list(["<s>", *(repr(piece)[2:-1] for piece in pieces), *padding])
    writer.add_token_types([3, *[1] * len(pieces), *[5] * len(padding)])
    writer.add_chat_template("rwkv-world")
    return write(
        writer, path, stored, lambda name: type if re.search("key|value|recep|output|embd", name) else Type.F32
    )
