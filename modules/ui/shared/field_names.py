"""Put a message in the page's words: where it names a flag or a setting that has a field, name the field."""

import re
from typing import Final

from modules.core.settings import controls
from modules.model_manager.options import MODEL_OPTIONS

FIELDS: Final = {option.flag: option.label for option in MODEL_OPTIONS.values()}
_CHOICES: Final = "|".join(choice for option in MODEL_OPTIONS.values() for choice in option.choices)
_FLAG: Final = re.compile(rf"(?<![^\s(])({'|'.join(FIELDS)})(?![\w-])( (?:{_CHOICES})\b)?")
_LABELS: Final = {name: control.label for name, control in controls().items()}
# A name such as `seed` is also a plain word, and counts only as the subject of a complaint.
_NAMES: Final = "|".join(name if "_" in name else rf"{name}(?=:| should)" for name in _LABELS)
_SETTING: Final = re.compile(rf"(?<!\S)({_NAMES})\b")


def name_fields(message: str) -> str:
    """Replace the flags and setting names in a message with the labels of their fields."""

    def field(flag: re.Match[str]) -> str:
        name = f"the option “{FIELDS[flag[1]]}”"
        return f"{name} set to{flag[2]}" if flag[2] else name

    return _SETTING.sub(lambda name: f"{_LABELS[name[0]]} ({name[0]})", _FLAG.sub(field, message))
