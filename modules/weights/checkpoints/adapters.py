"""PEFT LoRA adapters as files: what one consists of, and what its config says. No torch is needed for that."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, Self

import regex
from pydantic import BaseModel, ConfigDict, ValidationError

from modules.core.files import lower_keys, read_mapping
from modules.errors import ModelError

CONFIG: Final = "adapter_config.json"
WEIGHTS: Final = ("adapter_model.safetensors", "adapter_model.bin")

# With any of these, an adapter is not a sum that can be added to the weights.
_UNMERGEABLE: Final = (
    *("alora_invocation_tokens", "arrow_config", "ensure_weight_tying", "kasa_config", "layer_replication"),
    *("target_parameters", "trainable_token_indices", "use_bdlora", "use_qalora"),
)
_CHANGES_THE_BASE: Final = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


class AdapterConfig(BaseModel):
    """What merging needs from adapter_config.json. The rank is left out: each pair of tensors shows its own."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    lora_alpha: float = 8
    alpha_pattern: dict[str, float] = {}
    use_rslora: bool = False
    base_model_name_or_path: str = ""

    def scale(self, module: str, rank: int) -> float:
        alphas = self.alpha_pattern.items()
        own = (alpha for key, alpha in alphas if regex.fullmatch(rf"(.*\.)?({key})", module, timeout=1))
        return next(own, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


@dataclass(frozen=True)
class Adapter:
    name: str
    config: AdapterConfig
    files: tuple[Path, Path]
    """Its config and its weights."""

    @classmethod
    def read(cls, name: str, folder: Path) -> Self:
        if not (weights := adapter_weights(folder)):
            raise ModelError(f"a LoRA adapter is a folder with {CONFIG} and {WEIGHTS[0]}.")
        given = lower_keys(read_mapping(folder / CONFIG)).items()
        values = {key: value for key, value in given if value is not None or key == "lora_alpha"}
        _refuse_other_methods(values)
        try:
            return cls(name=name, config=AdapterConfig.model_validate(values), files=(folder / CONFIG, weights))
        except ValidationError as error:
            problem = error.errors()[0]
            raise ModelError(f"{problem['loc'][0]} in {CONFIG} cannot be {problem['input']!r}.") from None


def adapter_weights(folder: Path) -> Path | None:
    """Return the file of an adapter's weights, or None unless the folder holds a whole adapter."""
    found = (folder / name for name in WEIGHTS if (folder / name).is_file())
    return next(found, None) if (folder / CONFIG).is_file() else None


def _refuse_other_methods(values: dict[str, Any]) -> None:
    if "lora_alpha" not in values and "peft_type" not in values:
        raise ModelError(f"{CONFIG} has neither peft_type nor lora_alpha.")
    if (method := str(values.get("peft_type", "LORA")).strip().upper()) != "LORA":
        raise ModelError(f"its peft_type is {method!r}, and only LoRA can be applied.")
    if key := next(filter(values.get, _UNMERGEABLE), None):
        raise ModelError(f"it uses {key}, which cannot be added to a model's weights.")
    if (start := str(values.get("init_lora_weights")).lower()).startswith(_CHANGES_THE_BASE):
        raise ModelError(f"it was trained on weights that {start} had changed. Have PEFT convert it to plain LoRA.")
