"""transformers' own modelling code, ready to run: spread by accelerate on a GPU, and packed on a CPU."""

from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, GgufConfig

from modules.backends.contract import LoadOptions
from modules.backends.lora import merge_lora
from modules.backends.packed import pack_model
from modules.backends.packer import Packer
from modules.backends.weights import Weights, type_name
from modules.errors import ModelError
from modules.kernels.matmul import CARRIERS


def load_network(
    folder: Path, config: Any, weights: Weights, packer: Packer, options: LoadOptions, on_cpu: bool
) -> tuple[Any, str]:
    """The model, and a few words on how it runs."""
    trust = {"trust_remote_code": options.trust_remote_code}

    def load(**arguments: Any) -> Any:
        return _load_whole(folder, config, **trust, **arguments)

    if packer.bits and (not on_cpu or hasattr(config, "quantization_config")):
        raise ModelError(f"--weights {options.weights} needs --cpu, and a checkpoint that is not quantised already.")
    if not on_cpu:
        network = merge_lora(load(dtype="auto", device_map="auto"), weights.adapters)
        return network, f"on {network.device.type}, {type_name(network.dtype)}"
    dtype = weights.dtype or config.dtype
    if (dtype not in CARRIERS and not packer.bits) or hasattr(config, "quantization_config"):
        return merge_lora(load(dtype=torch.float32, device_map="cpu"), weights.adapters), "on the CPU, float32"
    network = load(dtype=dtype, device_map="cpu", experts_implementation="eager")

    # Loading in 16 bits also rounds a checkpoint's float32 parts, and constants such as Gemma's embedding scale.
    loaded = network.state_dict(keep_vars=True)
    for name, tensor in loaded.items():
        if weights.types.get(name) == torch.float32 and weights.shapes[name] == tensor.shape:
            tensor.data = weights.read(name, tuple(tensor.shape))
    if rounded := {name: b for name, b in network.named_buffers() if name not in loaded and b.dtype in CARRIERS}:
        with init_empty_weights(include_buffers=False):
            exact = _factory(config).from_config(network.config, dtype=torch.float32, **trust)
        for name, buffer in rounded.items():
            buffer.data = exact.get_buffer(name)

    pack_model(merge_lora(network, weights.adapters), packer)
    network.config.dtype = torch.float32
    return network, f"with the tuned CPU kernel, {options.weights if packer.bits else type_name(dtype)} weights"


def load_gguf_network(path: Path, config: Any, on_cpu: bool) -> tuple[Any, str]:
    # Left packed, some architectures would fetch a kernel from the Hub, and run it.
    unpacked = {"gguf_file": path.name, "quantization_config": GgufConfig(dequantize=True)}
    dtype, place = (torch.float32, "cpu") if on_cpu else (torch.bfloat16, "auto")
    network = _load_whole(path.parent, config, dtype=dtype, device_map=place, **unpacked)
    return network, f"on {'the CPU' if on_cpu else network.device.type}, {type_name(dtype)}"


def _factory(config: Any) -> Any:
    return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM


def _load_whole(folder: Path, config: Any, **arguments: Any) -> Any:
    network, report = _factory(config).from_pretrained(folder, config=config, output_loading_info=True, **arguments)
    if missing := report["missing_keys"]:  # transformers would fill them with random numbers
        raise ModelError(f"it lacks weights that its config calls for, such as {min(missing)}.")
    return network.eval().requires_grad_(False)
