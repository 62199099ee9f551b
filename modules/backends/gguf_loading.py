"""Load a GGUF file on our engine: with its own values on a tuned forward, or else through transformers."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from modules.backends import devices
from modules.backends.architectures.decoder import Decoder
from modules.backends.architectures.network import Network
from modules.backends.architectures.registry import FAMILIES, RWKV_VERSIONS
from modules.backends.architectures.rwkv import Rwkv
from modules.backends.contract import Backend
from modules.backends.gguf_runner import choose_runner
from modules.backends.packer import MAPPED, Packer, as_quantised, fingerprint
from modules.backends.tuned import TunedBackend, wants_mtp
from modules.core.load_options import LoadOptions
from modules.errors import ModelError
from modules.kernels.formats.registry import BLOCK_FORMATS
from modules.weights.checkpoints.sizes import footprint
from modules.weights.gguf.checkpoint import GgufCheckpoint, RwkvGgufCheckpoint
from modules.weights.gguf.file import FLOAT_TYPES, GgufFile
from modules.weights.gguf.hyperparameters import Hyperparameters
from modules.weights.gguf.rwkv_tensors import VERSIONS
from modules.weights.tokenizers.contract import Tokenizer
from modules.weights.tokenizers.gguf import load_gguf_tokenizer

logger = logging.getLogger(__name__)


def load_gguf(path: Path, options: LoadOptions, is_draft: bool = False) -> tuple[Backend, Tokenizer]:
    runner, file = choose_runner(path, options), GgufFile(path)
    if not is_draft:
        runner.announce(path, options)
    elif runner.kind != "tuned":
        raise ModelError(f"{runner.reason}.")
    tokenizer = load_gguf_tokenizer(dict(file.metadata))
    if runner.kind == "tuned":
        return _load_tuned(file, options, is_draft), tokenizer
    from modules.backends.transformers_loading import load_general_gguf  # its imports take seconds

    advice = "Run it with llama.cpp's llama-server, which does not unpack them"
    footprint(path, devices.is_on_cpu(options), general_path=True).require_room("exact", options.cpu, advice)
    return load_general_gguf(file, options), tokenizer


def _load_tuned(file: GgufFile, options: LoadOptions, is_draft: bool) -> Backend:
    checkpoint = RwkvGgufCheckpoint(file) if Hyperparameters(file).architecture in VERSIONS else GgufCheckpoint(file)
    if file.is_quantised:
        options = as_quantised(options, file.path.name, warns=not is_draft)
    # A GPU's kernels have no block types, so they would unpack the file to 16 bits. That is done only when asked.
    on_gpu = options.tuned_gpu and not devices.unsupported_reason(_unspread(options), 2 * file.count)
    if not on_gpu and not devices.is_on_cpu(options) and not is_draft:
        logger.warning("It runs on the CPU. To use the GPU, put a GPU build of llama.cpp's llama-server on PATH.")
    options = replace(options, cpu=options.cpu or not on_gpu)
    needed = footprint(file.path, on_cpu=True)
    if not (maps_experts := options.cpu and needed.must_map_experts(options.weights)):
        needed.require_room(options.weights, options.cpu, "Run it from the disk with --loader llama.cpp")
    _log_requantised(file)
    ops = devices.tuned_ops(options, checkpoint.dtype or torch.bfloat16)
    packer = Packer(ops, options.weights, file.paths, maps_experts=maps_experts)
    if isinstance(checkpoint, GgufCheckpoint):
        family, with_mtp = FAMILIES[checkpoint.config.model_type], wants_mtp(options) and not is_draft
        network: Network[Any] = Decoder(family, checkpoint, packer, with_mtp)
    else:
        network = Rwkv(RWKV_VERSIONS[checkpoint.config.version]._replace(folds_input_norm=False), checkpoint, packer)
    backend = TunedBackend(network, file.count, file.type_name, options, is_quantised=file.is_quantised or maps_experts)
    backend.description += MAPPED if maps_experts else ""
    backend.name_caches(fingerprint(file.paths))
    return backend


def _unspread(options: LoadOptions) -> LoadOptions:
    """Drop the options that spread a transformers model, which reach every model of a server."""
    return replace(options, auto_devices=False, gpu_memory=(), cpu_memory=None)


def _log_requantised(file: GgufFile) -> None:
    types = {tensor.type for tensor in file.tensors.values()} - BLOCK_FORMATS.keys() - FLOAT_TYPES.keys()
    if names := sorted(each.name for each in types if each is not None):
        logger.warning(
            "%s has weights in %s, for which there is no kernel. They run at 8 bits, and take more memory.",
            file.path.name,
            " and ".join(names),
        )
