"""Checkpoints of real shapes with random weights, made once in a folder."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import save_file

from benchmarks.common import MODELS
from modules.weights.download.hub import fetch_model
from tests.gguf_files import convert
from tests.small_models import random_rwkv, sentencepiece_tokenizer

LLAMAS = {"1.2B": (2048, 8192, 16), "8B": (4096, 14336, 32)}  # width, inner width and layers
RWKVS = {  # width, layers and the four low ranks
    "0.4B": (1024, 24, (64, 64, 32, 128)),
    "1.5B": (2048, 24, (96, 96, 64, 256)),
    "2.9B": (2560, 32, (96, 96, 64, 320)),
}
FAMILY_SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3.5-4B": {
        "model_type": "qwen3_5_text",
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]},
    },
    "Gemma4-E2B": {
        "model_type": "gemma4_text",
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_hidden_layers": 35,
        "layer_types": [*["sliding_attention"] * 4, "full_attention"] * 7,
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
    },
}
"""What differs from the defaults of transformers' configs."""


def llama_checkpoint(folder: Path, size: str) -> Path:
    from transformers import AutoModelForCausalLM, LlamaConfig

    path, (width, inner, layers) = folder / f"llama-{size}", LLAMAS[size]
    if not path.exists():
        sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
        config = LlamaConfig(vocab_size=128256, num_key_value_heads=8, tie_word_embeddings=size == "1.2B", **sizes)
        with torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu"):
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(path)
        torch.cuda.empty_cache()
        words = [f"word{index}" for index in range(config.vocab_size - 261)]
        sentencepiece_tokenizer(words).save_pretrained(path)  # type: ignore[no-untyped-call]
    return path


def rwkv_checkpoint(folder: Path, size: str) -> Path:
    path, (width, layers, ranks) = folder / f"rwkv7-{size}.pth", RWKVS[size]
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        random_rwkv(path, "7", 65536, width, layers, width // 64, inner=4, ranks=ranks, spread=width**-0.5)  # type: ignore[no-untyped-call]
    return path


def family_gguf(name: str, path: Path) -> None:
    """Write a float16 GGUF file of a family's real shape, with SmolLM2's tokens and made-up words after them."""
    from transformers import AutoConfig, AutoModelForCausalLM

    values = FAMILY_SHAPES[name] | {"bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": True}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**values, fills_vocabulary=True), dtype=torch.float16
        )
    noise = (torch.randn(1_000_003) * 0.02).half()  # repeated, which is many times faster than drawing every weight
    tensors = {}
    for index, (key, weight) in enumerate(model.state_dict().items()):
        drawn = noise.roll(index * 7919).repeat(weight.numel() // len(noise) + 1)[: weight.numel()].view(weight.shape)
        tensors[key] = drawn + 0.5 if weight.ndim == 1 else drawn
    del tensors["lm_head.weight"]
    with TemporaryDirectory(dir=path.parent) as temporary:
        save_file(tensors, (folder := Path(temporary)) / "model.safetensors")
        del tensors
        model.config.save_pretrained(folder)
        for file in fetch_model(MODELS["135M"], lambda _: None).glob("tokenizer*"):
            shutil.copy(file, folder)
        convert(folder, path)  # type: ignore[no-untyped-call]
