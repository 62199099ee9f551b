"""Put a message in the page's words: where it names a flag or a setting that has a field, name the field."""

import re
from typing import Final

from modules.core.settings import controls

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
_LABELS: Final = {name: control.label for name, control in controls().items()}
# A name such as `seed` is also a plain word, and counts only as the subject of a complaint.
_NAMES: Final = "|".join(name if "_" in name else rf"{name}(?=:| should)" for name in _LABELS)
_SETTING: Final = re.compile(rf"(?<!\S)({_NAMES})\b")


def name_fields(message: str) -> str:
    def field(flag: re.Match[str]) -> str:
        name = f"the option “{FIELDS[flag[1]]}”"
        return f"{name} set to{flag[2]}" if flag[2] else name

    return _SETTING.sub(lambda name: f"{_LABELS[name[0]]} ({name[0]})", _FLAG.sub(field, message))
