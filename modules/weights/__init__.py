"""Models as files: checkpoints, LoRA adapters, tokenizers, and downloading them."""
