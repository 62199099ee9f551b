"""Which small model is known to draft well for which large one."""

import re
from pathlib import Path
from typing import Final

from modules.models.model import Model

_FAMILIES: Final = {
    r"SmolLM2-1\.7B(-Instruct)?": r"HuggingFaceTB/SmolLM2-135M\1",
    r"Qwen2\.5(-Coder)?-(?:3|7|14|32|72)B(-Instruct)?": r"Qwen/Qwen2.5\1-0.5B\2",
    r"Qwen3-(?:4|8|14|32)B(-Base)?": r"Qwen/Qwen3-0.6B\1",
    r"(?:Meta-)?Llama-3\.[13]-(?:8|70)B(-Instruct)?": r"meta-llama/Llama-3.2-1B\1",
}


def known_draft(name: str) -> str | None:
    """Return the Hub id of a draft model for this one, if there is a known one."""
    for family, draft in _FAMILIES.items():
        if match := re.fullmatch(family, Path(name).name, re.IGNORECASE):
            return match.expand(draft)
    return None


def advice(name: str, model: Model) -> str | None:
    """Return a line that suggests a draft model, for a model that was loaded without one."""
    if model.capabilities.speculation and (draft := known_draft(name)):
        return f"A draft model is known for this one. For more speed, add --draft-model {draft}"
    return None
