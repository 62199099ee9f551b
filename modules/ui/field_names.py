"""Put a message in the page's words: where it names a flag that the Model tab has a field for, name the field."""

import re
from typing import Final

FIELDS: Final = {
    "--cache-type": "Attention cache",
    "--ctx-size": "Context, in tokens",
    "--draft-model": "Draft model",
    "--general-path": "Run the model's reference code",
    "--gpu-layers": "Layers on the GPU",
    "--lora": "LoRA adapters",
    "--no-speculation": "Do not guess ahead",
    "--remote-key": "API key",
    "--remote-model": "Which of its models",
    "--rwkv-strategy": "RWKV strategy",
    "--weights": "Weights",
}
_FLAG: Final = re.compile(rf"(?<![^\s(])({'|'.join(FIELDS)})(?![\w-])( int[48]\b)?")


def name_fields(message: str) -> str:
    def field(flag: re.Match[str]) -> str:
        name = f"the option “{FIELDS[flag[1]]}”"
        return f"{name} set to{flag[2]}" if flag[2] else name

    return _FLAG.sub(field, message)
