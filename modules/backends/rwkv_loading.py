"""Load an RWKV checkpoint on the fastest path that computes the same."""

from dataclasses import replace
from pathlib import Path
from typing import Final

import torch

from modules.backends import devices
from modules.backends.architectures.registry import RWKV_VERSIONS
from modules.backends.architectures.rwkv import Rwkv
from modules.backends.contract import Backend
from modules.backends.general.rwkv_package import PackageBackend
from modules.backends.packer import Packer, fingerprint
from modules.backends.tuned import TunedBackend
from modules.core.load_options import LoadOptions
from modules.errors import ModelError
from modules.weights.checkpoint import type_name
from modules.weights.checkpoints.sizes import Footprint, footprint
from modules.weights.rwkv_checkpoint import RwkvCheckpoint, RwkvConfig, inspect_checkpoint
from modules.weights.tokenizers.contract import Tokenizer
from modules.weights.tokenizers.rwkv import rwkv_tokenizer

_ON_CPU: Final = "cpu fp32"


def load_rwkv(path: Path, options: LoadOptions) -> tuple[Backend, Tokenizer]:
    config = inspect_checkpoint(path, options.rwkv_state)
    tokenizer, backend = rwkv_tokenizer(config.vocabulary_size, path), _backend(config, options)
    files = [path, Path(options.rwkv_state).expanduser()] if options.rwkv_state else [path]
    backend.identity = f"{fingerprint(files)} {backend.description}"
    return backend, tokenizer


def _backend(config: RwkvConfig, options: LoadOptions) -> Backend:
    if options.gpu_memory or options.cpu_memory:
        raise ModelError("an RWKV model is spread by --rwkv-strategy, not by --gpu-memory or --cpu-memory.")
    strategy = " ".join((options.rwkv_strategy or "").lower().split())
    if strategy == _ON_CPU or (not strategy and torch.mps.is_available()):
        strategy, options = "", replace(options, cpu=True)
    reason = "--rwkv-strategy chose the package" if strategy else _unsupported_reason(config, options)
    if not reason:
        # In float16 the deeper layers overflow.
        ops = devices.tuned_ops(options, torch.bfloat16 if config.dtype == torch.bfloat16 else torch.float32)
        packer = Packer(ops, options.weights, [config.path])
        network = Rwkv(RWKV_VERSIONS[config.version], RwkvCheckpoint(config), packer)
        return TunedBackend(network, config.count, type_name(config.dtype), options)
    if options.weights != "exact":
        raise ModelError(f"--weights {options.weights} needs the tuned forward ({reason}).")
    default = "cuda fp16" if torch.cuda.is_available() and not options.cpu else _ON_CPU
    if (strategy or default) == _ON_CPU:  # the package widens every weight to float32
        Footprint(4 * config.count).require_room("exact", on_cpu=True)
    backend = PackageBackend(config, strategy or default, options)
    backend.description += f" ({reason})"
    return backend


def _unsupported_reason(config: RwkvConfig, options: LoadOptions) -> str | None:
    if config.version not in RWKV_VERSIONS:
        return f"RWKV-{config.version} has no tuned forward"
    size = footprint(config.path, devices.is_on_cpu(options)).size(options.weights)
    return devices.unsupported_reason(options, size)
