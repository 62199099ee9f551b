"""Load an RWKV checkpoint on the fastest path that computes the same."""

from pathlib import Path

import torch

from modules.backends.contract import Backend, LoadOptions, Tokenizer
from modules.backends.packer import Packer, fingerprint
from modules.backends.rwkv import VERSIONS, Rwkv
from modules.backends.rwkv_checkpoint import RwkvCheckpoint, inspect_checkpoint
from modules.backends.rwkv_package import PackageBackend
from modules.backends.rwkv_tokenizer import rwkv_tokenizer
from modules.backends.slotted import SlottedBackend
from modules.backends.weights import type_name
from modules.errors import ModelError
from modules.kernels.cpu import CpuOps


def load_rwkv(path: Path, options: LoadOptions) -> tuple[Backend, Tokenizer]:
    checkpoint = inspect_checkpoint(path, options.rwkv_state)
    tokenizer, backend = rwkv_tokenizer(checkpoint.vocabulary_size, path), _backend(checkpoint, options)
    files = [path, Path(options.rwkv_state).expanduser()] if options.rwkv_state else [path]
    backend.identity = f"{fingerprint(files)} {backend.description}"
    return backend, tokenizer


def _backend(checkpoint: RwkvCheckpoint, options: LoadOptions) -> Backend:
    default = "cuda fp16" if torch.cuda.is_available() and not options.cpu else "cpu fp32"
    strategy = " ".join((options.rwkv_strategy or default).lower().split())
    if strategy == "cpu fp32" and checkpoint.version in VERSIONS and not options.general_path:
        network = Rwkv(checkpoint, Packer(CpuOps(), options.weights, [checkpoint.path]))
        return SlottedBackend(network, checkpoint.count, type_name(checkpoint.dtype), options)
    if options.weights != "exact":
        raise ModelError(f"--weights {options.weights} needs the tuned forward: RWKV 4, 6 or 7, on the CPU, in fp32.")
    return PackageBackend(checkpoint, strategy, options)
