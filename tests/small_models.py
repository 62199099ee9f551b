"""Small checkpoints with random weights, and real tokenizers to go with them."""

import torch

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAN = "google/flan-t5-small"
GPT2 = "openai-community/gpt2"

_COMMON = {
    "vocab_size": 261,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
ARCHITECTURES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {"head_dim": 20},
    "mistral": {"sliding_window": 8},
    "gemma2": {"head_dim": 12, "sliding_window": 8},
    "gemma3_text": {"head_dim": 12, "sliding_window": 8},
    "phi3": {},
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 72, "word_embed_proj_dim": 48},
    "bloom": {},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 12},
    "mamba": {"state_size": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "rwkv": {"attention_hidden_size": 48},
}


def sentencepiece_tokenizer(words=(), chat_template=None):
    """Llama 2's kind: a BOS, `▁` for a space, and a token for each byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", *words]
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, [], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", unk_token="<unk>", chat_template=chat_template
    )


def random_transformer(folder, architecture="llama", dtype=torch.bfloat16, **config):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, **_COMMON | ARCHITECTURES.get(architecture, {}) | config)
    network = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in network.parameters():  # biases start at 0 and norms at 1, which would hide mistakes
            parameter += torch.randn_like(parameter) * 0.1
        for name, buffer in network.named_buffers():
            buffer *= 0.8 if name.endswith("layer_scalar") else 1
    network.to(dtype).save_pretrained(folder)
    sentencepiece_tokenizer().save_pretrained(folder)
    return folder


def random_adapter(folder, model, seed=0, spread=0.1, **config):
    """Has peft write a LoRA for the model in a folder. Returns the adapted network."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(seed)
    network = get_peft_model(AutoModelForCausalLM.from_pretrained(model), LoraConfig(r=4, lora_alpha=12, **config))
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, network.parameters()):
            parameter += torch.randn_like(parameter) * spread
    network.save_pretrained(folder)
    return network


def random_rwkv(
    path,
    version,
    vocabulary=256,
    width=64,
    layers=2,
    heads=2,
    extra=None,
    inner=3,
    ranks=(8,) * 4,
    spread=0.2,
    dtype=torch.bfloat16,
):
    torch.manual_seed(0)
    size, row, square = width // heads, (1, 1, width), (width, width)
    layer = {f"att.{name}.weight": square for name in ("key", "value", "receptance", "output")}
    layer |= {"ffn.key.weight": (inner * width, width), "ffn.value.weight": (width, inner * width)}
    norms = ["ln1", "ln2"] + ["att.ln_x"] * (version != "4")
    layer |= {f"{norm}.{part}": (width,) for norm in norms for part in ("weight", "bias")}
    if version.startswith("7"):
        layer |= {f"att.{name}": row for name in "x_r x_w x_k x_v x_a x_g w0 a0 v0 k_k k_a".split()}  # noqa: SIM905
        for name, rank in zip("wavg", ranks, strict=True):
            layer |= {f"att.{name}1": (width, rank), f"att.{name}2": (rank, width)}
        layer |= {"att.r_k": (heads, size), "ffn.x_k": row}
    else:
        gated, mix = version in ("5.1", "5.2", "6"), "maa" if version == "6" else "mix"
        layer |= {f"att.time_{mix}_{name}": row for name in "kvr" + "g" * gated + "xw" * (version == "6")}
        layer |= {f"ffn.time_{mix}_{name}": row for name in "kr"} | {"ffn.receptance.weight": square}
        decay = {"4": (width,), "5": (heads,), "5.1": (heads,)}.get(version, (heads, size))
        layer |= {"att.time_decay": decay, "att.time_faaaa" if len(decay) == 2 else "att.time_first": decay}
        layer |= {"att.gate.weight": square} if gated else {}
    if version == "6":
        layer |= {"att.time_decay": row, "att.time_maa_w1": (width, 40), "att.time_maa_w2": (5, 8, width)}
        layer |= {"att.time_decay_w1": (width, 8), "att.time_decay_w2": (8, width)}
    if version == "7a":
        layer |= {"ffn.s_emb.weight": (vocabulary, 1024), "ffn.s_emb_x.weight": (1024, width)}
        layer |= {"ffn.s0": (1, 1, 3 * width), "ffn.s1": (width, 32), "ffn.s2": (32, 3 * width)}
    shapes = {f"blocks.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    shapes |= {f"{norm}.{part}": (width,) for norm in ("blocks.0.ln0", "ln_out") for part in ("weight", "bias")}
    shapes |= {"emb.weight": (vocabulary, width), "head.weight": (vocabulary, width)}
    weights = (
        (name, torch.randn(shape) * spread + ("ln" in name and "weight" in name)) for name, shape in shapes.items()
    )
    torch.save({name: weight.to(dtype) for name, weight in weights} | (extra or {}), path)
    return path
