"""Load a transformers checkpoint with its own values: spread by accelerate on a GPU, and packed on a CPU."""

from collections import Counter
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any, Final

import torch
from accelerate import init_empty_weights
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging as transformers_logging

from modules.backends.contract import LoadOptions
from modules.backends.packed import can_pack, pack_model
from modules.backends.transformers_tokenizer import TransformersTokenizer
from modules.errors import ModelError
from modules.hub import weight_files

_FLOAT_TYPES: Final = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


def load_network(folder: Path, options: LoadOptions) -> tuple[Any, str]:
    """The model, and a few words on how it runs."""
    transformers_logging.disable_progress_bar()
    transformers_logging.set_verbosity_error()
    config = AutoConfig.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
    if torch.accelerator.is_available() and not options.cpu:
        network = _from_pretrained(folder, options, config=config, dtype="auto", device_map="auto")
        return network, f"transformers on {network.device.type}, {_type_name(network.dtype)}"
    dtype = _stored_type(folder) or config.dtype
    if not can_pack(dtype) or hasattr(config, "quantization_config"):
        network = _from_pretrained(folder, options, config=config, dtype=torch.float32, device_map="cpu")
        return network, "transformers on the CPU, float32"
    network = _from_pretrained(
        folder, options, config=config, dtype=dtype, device_map="cpu", experts_implementation="eager"
    )
    _undo_rounding(network, folder, options)
    pack_model(network)
    network.config.dtype = torch.float32
    return network, f"transformers with the tuned CPU kernel, {_type_name(dtype)} weights"


def load_tokenizer(folder: Path, network: Any, options: LoadOptions) -> TransformersTokenizer:
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
    if not tokenizer.encode("a", add_special_tokens=False):  # transformers makes up an empty one
        raise ModelError("its tokenizer files are missing.")
    configs = (network.generation_config, network.config, network.config.get_text_config())
    declared = (getattr(config, "eos_token_id", None) for config in configs)
    ends = [end for ids in declared for end in (ids if isinstance(ids, list) else [ids])]
    return TransformersTokenizer(tokenizer, ends)


def _from_pretrained(folder: Path, options: LoadOptions, **arguments: Any) -> Any:
    network, report = AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=options.trust_remote_code, output_loading_info=True, **arguments
    )
    if missing := report["missing_keys"]:  # transformers would fill them with random numbers
        raise ModelError(
            f"it lacks {len(missing)} weights that {type(network).__name__} needs, such as {min(missing)}."
        )
    return network.eval().requires_grad_(False)


def _stored_tensors(folder: Path) -> Iterator[tuple[str, Any]]:
    for path in weight_files(folder):
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                for name in list(file.keys()):
                    yield name, file.get_slice(name)


def _stored_type(folder: Path) -> torch.dtype | None:
    """The type of most of the weights. The config's word for it is sometimes wrong."""
    sizes: Counter[str] = Counter()
    for _, tensor in _stored_tensors(folder):
        sizes[tensor.get_dtype()] += prod(tensor.get_shape())
    return _FLOAT_TYPES.get(sizes.most_common(1)[0][0]) if sizes else None


def _undo_rounding(network: Any, folder: Path, options: LoadOptions) -> None:
    """Loading in 16 bits also rounds a checkpoint's float32 parts, and constants such as Gemma's embedding scale."""
    loaded = network.state_dict(keep_vars=True)
    for name, tensor in _stored_tensors(folder):
        if tensor.get_dtype() == "F32" and name in loaded and list(loaded[name].shape) == tensor.get_shape():
            loaded[name].data = tensor[...]
    constants = {name: buffer for name, buffer in network.named_buffers() if name not in loaded}
    if rounded := [name for name, buffer in constants.items() if can_pack(buffer.dtype)]:
        with init_empty_weights(include_buffers=False):
            exact = AutoModelForCausalLM.from_config(
                network.config, dtype=torch.float32, trust_remote_code=options.trust_remote_code
            )
        for name in rounded:
            constants[name].data = exact.get_buffer(name)


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
