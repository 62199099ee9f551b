"""Where a model runs, and how much memory its cache gets there."""

import os
from importlib.util import find_spec
from typing import Any, Final

import torch

from modules.core.load_options import LoadOptions
from modules.core.memory import free_memory
from modules.errors import describe
from modules.kernels.cpu.ops import CpuOps
from modules.kernels.cpu.replays import Replays
from modules.kernels.ops import Ops

CPU: Final = torch.device("cpu")
_SPARE_BYTES: Final = 1e9  # of a GPU, for activations and a small cache


def is_on_cpu(options: LoadOptions) -> bool:
    return options.cpu or not (torch.accelerator.is_available() or (options.tuned_gpu and _is_interpreted()))


def unsupported_reason(options: LoadOptions, weight_bytes: int) -> str | None:
    """Return why no tuned forward can run on the device, or None if one can."""
    if options.general_path:
        return "as asked"
    if options.cpu_memory or ((options.gpu_memory or options.auto_devices) and not is_on_cpu(options)):
        return "spread as asked"
    if is_on_cpu(options) or _is_interpreted():
        return None
    if not torch.cuda.is_available() or torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
        return "tuned forwards need a CPU, or an NVIDIA GPU from 2020 on"
    if not find_spec("triton"):
        return "tuned forwards need Triton on a GPU, and it is not installed"
    if not options.tuned_gpu and options.weights == "exact":
        return "--tuned-gpu selects a tuned forward"
    if problem := _triton_problem():
        return f"Triton cannot start, perhaps for want of a C compiler or Python's headers: {problem}"
    return "it does not fit one GPU" if weight_bytes + _SPARE_BYTES > free_on(torch.device("cuda")) else None


def tuned_ops(options: LoadOptions, dtype: torch.dtype | None) -> Ops[Any]:
    """Return the op set of the chosen device. `dtype` is what a GPU computes in."""
    if is_on_cpu(options):
        return cpu_ops(options)
    from modules.kernels.gpu.ops import GpuOps  # it imports Triton

    dtype = dtype or torch.float32
    cache_type = getattr(torch, options.cache_type) if options.cache_type else dtype
    return GpuOps(CPU if _is_interpreted() else torch.device("cuda"), dtype, cache_type)


def cpu_ops(options: LoadOptions, replays: Replays | None = None) -> CpuOps:
    return CpuOps(options.cache_type or ("float32" if options.weights == "exact" else "float16"), replays)


def free_on(device: torch.device) -> int:
    """Return the free bytes of a device's memory."""
    if device.type != "cuda":
        return free_memory()
    torch.cuda.empty_cache()  # release what loading used temporarily
    return int(torch.cuda.mem_get_info(device.index)[0])


def cache_budget(options: LoadOptions, device: torch.device) -> int:
    """Return the bytes for the KV cache: by default half of what is free. Call it once the weights are loaded."""
    return int(options.cache_size * 1e9) if options.cache_size else free_on(device) // 2


def _triton_problem() -> str | None:
    """Start Triton's driver, which builds a small C module the first time. Returns what went wrong, if anything."""
    from triton.runtime import driver

    try:
        driver.active.get_current_target()
    except Exception as error:  # a missing compiler, a failed one and a missing libcuda each raise another kind
        return describe(error)
    return None


def _is_interpreted() -> bool:
    """Whether Triton's interpreter is on, which runs its kernels slowly on a CPU."""
    return os.environ.get("TRITON_INTERPRET") == "1"
