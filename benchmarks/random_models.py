"""Checkpoints of real shapes with random weights, made once in a folder."""

from pathlib import Path

import torch

from tests.small_models import random_rwkv, sentencepiece_tokenizer

LLAMAS = {"1.2B": (2048, 8192, 16), "8B": (4096, 14336, 32)}  # width, inner width and layers
RWKVS = {  # width, layers and the four low ranks
    "0.4B": (1024, 24, (64, 64, 32, 128)),
    "1.5B": (2048, 24, (96, 96, 64, 256)),
    "2.9B": (2560, 32, (96, 96, 64, 320)),
}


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
