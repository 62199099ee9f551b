"""The options that belong to one model. Those that run code or commands are flags only, and are not among them."""

from collections.abc import Mapping
from typing import Annotated, Any, Final, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from modules.errors import InputError

Kind = Literal["transformers", "rwkv", "gguf", "remote"]

_ENGINE: Final = ("weights", "ctx_size", "draft_model", "no_speculation", "general_path")
OFFERED: Final[Mapping[Kind, tuple[str, ...]]] = {
    "transformers": (*_ENGINE, "cache_type", "lora"),
    "rwkv": (*_ENGINE, "rwkv_strategy"),
    "gguf": ("ctx_size", "gpu_layers"),
    "remote": ("ctx_size", "remote_model", "remote_key"),
}


class ModelOptions(BaseModel):
    """Named as in LoadOptions."""

    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    weights: Literal["exact", "int8", "int4"] = "exact"
    cache_type: Literal["float32", "float16"] | None = None
    ctx_size: Annotated[int, Field(ge=0)] | None = None
    draft_model: str | None = None
    lora: list[str] = []
    no_speculation: bool = False
    general_path: bool = False
    rwkv_strategy: str | None = None
    gpu_layers: int | None = None
    remote_model: str | None = None
    remote_key: str | None = None


def checked_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """An empty field stands for the default."""
    try:
        options = ModelOptions.model_validate({name: None if value == "" else value for name, value in values.items()})
    except ValidationError as error:
        problem = error.errors()[0]
        flag = f"--{problem['loc'][0]}".replace("_", "-")
        raise InputError(f"Check {flag}: {problem['msg']}.") from None
    return options.model_dump(exclude_unset=True)
