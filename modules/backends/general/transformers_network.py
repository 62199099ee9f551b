"""Load a transformers model: spread by accelerate on a GPU, and packed on a CPU."""

import weakref
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Final

import torch
from accelerate import init_empty_weights
from accelerate.utils import get_max_memory
from platformdirs import user_cache_path
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoModelForSeq2SeqLM,
    GgufConfig,
    PreTrainedModel,
)

from modules.backends.architectures.layers.rope import stretched_context
from modules.backends.devices import is_on_cpu
from modules.backends.general.packed import pack_model
from modules.backends.packer import Packer
from modules.core.load_options import LoadOptions
from modules.core.memory import free_memory, parse_amount
from modules.errors import ModelError
from modules.kernels.formats.registry import HALF_FORMATS
from modules.kernels.plans import HostArray
from modules.weights.checkpoint import type_name
from modules.weights.lora import merge_lora
from modules.weights.safetensors_reader import Weights
from modules.weights.text_part import text_config

_CONTEXT_NAMES: Final = ("max_position_embeddings", "max_seq_len", "seq_length")


def load_network(
    folder: Path, config: Any, weights: Weights, packer: Packer[HostArray], options: LoadOptions
) -> tuple[Any, str]:
    """Return the model, and a few words on how it runs."""
    trust = {"trust_remote_code": options.trust_remote_code}

    def load(**arguments: Any) -> Any:
        return _load_whole(folder, config, **trust, **arguments)

    if packer.format and hasattr(config, "quantization_config"):
        raise ModelError(f"--weights {options.weights} needs a checkpoint that is not quantised already.")
    if options.cpu_memory or not is_on_cpu(options):
        network, places = _spread(load, options)
        if weights.adapters and any(weight.is_meta for weight in network.parameters()):
            raise ModelError(f"a LoRA cannot be applied while the model is spread over {places}.")
        return merge_lora(network, weights.adapters), f"on {places}, {type_name(network.dtype)}"
    dtype = weights.dtype or config.dtype
    if (dtype not in HALF_FORMATS and not packer.format) or hasattr(config, "quantization_config"):
        return merge_lora(load(dtype=torch.float32, device_map="cpu"), weights.adapters), "on the CPU, float32"
    network = load(dtype=dtype, device_map="cpu", experts_implementation="eager")

    # Loading in 16 bits also rounds a checkpoint's float32 parts, and constants such as Gemma's embedding scale.
    loaded = network.state_dict(keep_vars=True)
    for name, tensor in loaded.items():
        if weights.types.get(name) == torch.float32 and weights.shapes[name] == tensor.shape:
            tensor.data = weights.read_dense(name, tuple(tensor.shape))
    rounded = {name: b for name, b in network.named_buffers() if name not in loaded and b.dtype in HALF_FORMATS}
    if rounded:
        with init_empty_weights(include_buffers=False):
            exact = _factory(config).from_config(network.config, dtype=torch.float32, **trust)
        for name, buffer in rounded.items():
            buffer.data = exact.get_buffer(name)

    pack_model(merge_lora(network, weights.adapters), packer)
    network.config.dtype = network.config.get_text_config().dtype = torch.float32
    return network, f"with the tuned CPU kernel, {options.weights if packer.format else type_name(dtype)} weights"


def load_gguf_network(path: Path, config: Any, on_cpu: bool) -> tuple[Any, str]:
    # Left packed, some architectures would fetch a kernel from the Hub, and run it.
    unpacked = {"gguf_file": path.name, "quantization_config": GgufConfig(dequantize=True)}
    dtype, place = (torch.float32, "cpu") if on_cpu else (torch.bfloat16, "auto")
    network = _load_whole(path.parent, config, dtype=dtype, device_map=place, **unpacked)
    return network, f"on {'the CPU' if on_cpu else network.device.type}, {type_name(dtype)}"


def context_size(config: Any) -> int | None:
    sizes = (getattr(config, name, None) for name in _CONTEXT_NAMES)
    return next((stretched_context(config, size) for size in sizes if size and size > 0), None)


def _spread(load: Callable[..., Any], options: LoadOptions) -> tuple[Any, str]:
    """Load a model over the GPUs, then main memory, then the disk. Also returns which of them it took."""
    on_cpu = is_on_cpu(options)
    room = {"cpu": free_memory()} if on_cpu else get_max_memory()
    if options.gpu_memory and not on_cpu:
        if len(options.gpu_memory) > (count := torch.cuda.device_count()):
            raise ModelError(f"--gpu-memory has {len(options.gpu_memory)} amounts, and there are {count} CUDA GPUs.")
        room = dict(enumerate(map(parse_amount, options.gpu_memory))) | {"cpu": room["cpu"]}
    if options.cpu_memory:
        room["cpu"] = parse_amount(options.cpu_memory)
    offloaded = _offload_folder()
    limits = {"max_memory": room} if options.gpu_memory or options.cpu_memory else {}
    dtype = torch.float32 if on_cpu else "auto"
    network = load(dtype=dtype, device_map="auto", offload_folder=offloaded.name, **limits)
    weakref.finalize(network, offloaded.cleanup)
    places = dict.fromkeys(getattr(network, "hf_device_map", {"": network.device.type}).values())
    return network, " and ".join(f"GPU {place}" if isinstance(place, int) else str(place) for place in places)


def _offload_folder() -> TemporaryDirectory[str]:
    """Make a folder for offloaded weights. Prefer the cache folder, because temporary files are often in memory."""
    try:
        return TemporaryDirectory(dir=user_cache_path("tokenloom", appauthor=False, ensure_exists=True))
    except OSError:
        return TemporaryDirectory()


def _factory(config: Any) -> Any:
    if config.is_encoder_decoder:
        return AutoModelForSeq2SeqLM
    is_wrapped = text_config(config) is not config and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    return AutoModelForMultimodalLM if is_wrapped and not hasattr(config, "auto_map") else AutoModelForCausalLM


def _drop_towers(network: Any) -> None:
    """Free a wrapper's vision and audio encoders, which text never reaches."""
    if text_config(network.config) is not network.config:
        decoder = network.get_decoder()
        for name, child in list(network.base_model.named_children()):
            if isinstance(child, PreTrainedModel) and all(each is not decoder for each in child.modules()):
                setattr(network.base_model, name, None)


def _load_whole(folder: Path, config: Any, **arguments: Any) -> Any:
    # By default, transformers fetches compiled kernels from the Hub for a GPU, and runs them.
    network, report = _factory(config).from_pretrained(
        folder, config=config, output_loading_info=True, use_kernels=False, **arguments
    )
    if missing := report["missing_keys"]:  # transformers would fill them with random numbers
        raise ModelError(f"it lacks weights that its config calls for, such as {min(missing)}.")
    _drop_towers(network)
    return network.eval().requires_grad_(False)
