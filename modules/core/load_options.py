"""Every load option, declared once.

The flags, `load_model`'s keywords, the Model tab's form, remembered options and docs/load-options.md derive from it.
"""

import reprlib
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from typing import Annotated, Any, Final, Literal, Self, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass

from modules.core.load_option_types import (
    KIND_NAMES,
    AbsolutePath,
    Amount,
    Amounts,
    Count,
    Gigabytes,
    Integer,
    ModelKind,
    ModelName,
    ModelNames,
    Option,
)
from modules.errors import InputError, ModelError

DEFAULT_MODEL: Final = "HuggingFaceTB/SmolLM2-360M-Instruct"

MODEL, MEMORY, SPEED, RWKV, SERVERS = "Model", "Memory and GPUs", "Speed", "RWKV", "GGUF files and remote servers"
_LOCAL: Final[tuple[ModelKind, ...]] = ("transformers", "rwkv", "gguf")


@dataclass(frozen=True, kw_only=True, config=ConfigDict(allow_inf_nan=False, use_attribute_docstrings=True))
class LoadOptions:
    """How to load a model. Use `parse` for values that come from a user."""

    weights: Annotated[
        Literal["exact", "int8", "int5", "int4"],
        Option(
            group=MEMORY,
            kinds=_LOCAL,
            refused_for=("remote",),
            scope="inherited",
            shortcuts={"--load-in-8bit": "int8", "--load-in-4bit": "int4"},
            label="Weights",
        ),
    ] = "exact"
    """int8 takes half the memory, and is faster and nearly exact. int4 takes a third, and is fastest and less exact.
    int5 is between them, and needs a CPU."""
    ctx_size: Annotated[
        Count | None,
        Option(
            group=MEMORY,
            kinds=(*_LOCAL, "remote"),
            scope="inherited",
            unset="all that the model has",
            metavar="N",
            label="Context, in tokens",
        ),
    ] = None
    """Limit the context to this many tokens."""
    cache_type: Annotated[
        Literal["float32", "float16", "int8"] | None,
        Option(
            group=MEMORY,
            kinds=("transformers", "gguf"),
            refused_for=("remote",),
            scope="inherited",
            unset="float32, or float16 with quantised weights",
            label="KV cache type",
        ),
    ] = None
    """The KV cache's type on the tuned path. float16 halves its memory, and int8 halves it again."""
    cache_size: Annotated[
        Gigabytes | None, Option(group=MEMORY, kinds=_LOCAL, unset="half of what the model leaves free", metavar="GB")
    ] = None
    """Memory for the KV cache and the prefix cache, in GB."""
    state_cache_size: Annotated[Gigabytes, Option(group=MEMORY, kinds=_LOCAL, metavar="GB")] = 8
    """Disk space for what the model has read of the page's chats, in GB. 0 keeps none."""
    keep_api_prompts: Annotated[bool, Option(group=MEMORY, kinds=_LOCAL)] = False
    """Keep every prompt in that disk cache, also those of the APIs."""
    cpu: Annotated[bool, Option(group=MEMORY, kinds=_LOCAL)] = False
    """Use the CPU even if there is a GPU."""
    auto_devices: Annotated[bool, Option(group=MEMORY, kinds=("transformers",), aliases=("--disk",))] = False
    """Spread the weights over GPUs, main memory and the disk."""
    gpu_memory: Annotated[Amounts, Option(group=MEMORY, kinds=("transformers",), metavar="GIB")] = ()
    """The most memory for weights on each GPU, such as 10 (GiB) or 3500MiB. RWKV needs a strategy instead."""
    cpu_memory: Annotated[Amount | None, Option(group=MEMORY, kinds=("transformers",), metavar="GIB")] = None
    """The most main memory for weights, in the same form. The rest stay on the disk. RWKV needs a strategy instead."""

    draft_model: Annotated[
        ModelName | None,
        Option(
            group=SPEED,
            kinds=_LOCAL,
            refused_for=("remote",),
            scope="first",
            unset="the best one on this machine",
            metavar="X",
            label="Draft model",
        ),
    ] = None
    """A small model for speculative decoding, or none. The text stays the same."""
    no_speculation: Annotated[
        bool, Option(group=SPEED, kinds=_LOCAL, scope="inherited", label="No speculative decoding")
    ] = False
    """Turn speculative decoding off. The text is the same, but it comes more slowly and takes less memory."""
    general_path: Annotated[bool, Option(group=SPEED, kinds=_LOCAL, scope="first", label="General path")] = False
    """Run the model's reference code, not a tuned forward or llama-server."""
    threads: Annotated[Count | None, Option(group=SPEED, kinds=_LOCAL, unset="one a core", metavar="N")] = None
    """CPU threads."""
    tuned_gpu: Annotated[bool, Option(group=SPEED, kinds=_LOCAL)] = False
    """Run tuned forwards on an NVIDIA GPU. This is experimental."""

    model_dir: Annotated[
        AbsolutePath | None, Option(group=MODEL, kinds=_LOCAL, unset="models in the data folder", metavar="DIR")
    ] = None
    """The folder of your models."""
    lora: Annotated[
        ModelNames,
        Option(
            group=MODEL,
            kinds=("transformers",),
            refused_for=("rwkv", "gguf", "remote"),
            scope="first",
            metavar="X",
            accumulates=True,
            label="LoRA adapters",
        ),
    ] = ()
    """PEFT LoRA adapters: Hub ids, folders, or names in the adapters' folder."""
    lora_dir: Annotated[
        AbsolutePath | None,
        Option(group=MODEL, kinds=("transformers",), unset="loras in the data folder", metavar="DIR"),
    ] = None
    """The folder of your adapters."""
    trust_remote_code: Annotated[bool, Option(group=MODEL, kinds=("transformers",))] = False
    """Run the Python code that comes with a model."""

    rwkv_strategy: Annotated[
        str | None,
        Option(
            group=RWKV,
            kinds=("rwkv",),
            scope="inherited",
            unset="cpu fp32, or cuda fp16 with a GPU",
            metavar="S",
            label="RWKV strategy",
        ),
    ] = None
    """The devices and types, as the rwkv package writes them."""
    rwkv_state: Annotated[
        AbsolutePath | None,
        Option(group=RWKV, kinds=("rwkv",), refused_for=("transformers", "gguf"), scope="first", metavar="FILE"),
    ] = None
    """A state-tuning file for the model."""

    loader: Annotated[
        Literal["tokenloom", "llama.cpp"] | None,
        Option(
            group=SERVERS,
            kinds=("gguf",),
            scope="inherited",
            unset="llama.cpp with a GPU, else tokenloom",
            label="Loader",
        ),
    ] = None
    """What runs a GGUF file: Tokenloom's own engine, or llama.cpp's llama-server."""
    gpu_layers: Annotated[
        Integer | None,
        Option(
            group=SERVERS,
            kinds=("gguf",),
            scope="inherited",
            unset="as llama.cpp decides",
            metavar="N",
            label="Layers on the GPU",
        ),
    ] = None
    """How many layers llama-server offloads to the GPU."""
    extra_flags: Annotated[str | None, Option(group=SERVERS, kinds=("gguf",), scope="first", metavar="FLAGS")] = None
    """More flags for llama-server."""
    remote_model: Annotated[
        str | None,
        Option(
            group=SERVERS,
            kinds=("remote",),
            scope="first",
            unset="its first",
            metavar="NAME",
            label="Which of its models",
        ),
    ] = None
    """The model's name on the remote server."""
    remote_key: Annotated[
        str | None,
        Option(group=SERVERS, kinds=("remote",), scope="first", metavar="KEY", label="API key", is_secret=True),
    ] = None
    """The remote server's API key. It is kept until Tokenloom stops, and never written to disk."""

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> Self:
        """Validate, or raise an InputError that names the option."""
        return cls(**{name: parse_value(find_option(name), value) for name, value in values.items()})

    def require_suitable(self, kind: ModelKind) -> None:
        """Raise if an option is set that this kind of model refuses."""
        for option in OPTIONS.values():
            if kind in option.refused_for and getattr(self, option.name) != option.default:
                needed = " or ".join(KIND_NAMES[each] for each in option.kinds)
                raise ModelError(f"{option.flag} does not apply to {KIND_NAMES[kind]}. It needs {needed}.")


def _collect_options() -> dict[str, Option]:
    """Complete each field's Option with the field's name, docstring, default, type and range."""
    hints, defaults, options = get_type_hints(LoadOptions, include_extras=True), LoadOptions(), {}
    for name, schema in TypeAdapter(LoadOptions).json_schema()["properties"].items():
        value = schema.get("anyOf", [schema])[0]
        options[name] = replace(
            hints[name].__metadata__[-1],
            name=name,
            help=" ".join(schema["description"].split()),
            default=getattr(defaults, name),
            json_type=value["type"],
            choices=tuple(value.get("enum", ())),
            minimum=value.get("minimum"),
            maximum=value.get("maximum"),
        )
    return options


OPTIONS: Final[Mapping[str, Option]] = _collect_options()


def find_option(name: str) -> Option:
    """Return the option of this name, or raise an InputError with the nearest spelling."""
    if name not in OPTIONS:
        hints = "".join(f" Did you mean {match}?" for match in get_close_matches(name, OPTIONS, 1))
        raise InputError(f"{name} is not a load option.{hints}")
    return OPTIONS[name]


def parse_value(option: Option, value: object, shown_as: str = "") -> Any:
    """Return a value in its option's type. None and "" stand for the default. An error calls the option `shown_as`."""
    if value is None or (isinstance(value, str) and not value):
        return option.default
    keywords: dict[str, Any] = {option.name: value}
    try:
        return getattr(LoadOptions(**keywords), option.name)
    except ValidationError as error:
        name, cause = shown_as or option.name, error.errors()[0].get("ctx", {}).get("error")
        if isinstance(cause, InputError):
            raise InputError(f"{name}: {cause}") from None
        given = type(value).__name__ if option.is_secret else reprlib.repr(value)
        raise InputError(f"{name} must be {option.expected}, not {given}.") from None


def load_options(flags: Namespace) -> dict[str, Any]:
    """Return the load options that were given on a command line."""
    return {name: value for name in OPTIONS if (value := getattr(flags, name)) is not None}
