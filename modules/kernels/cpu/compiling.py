"""How kernels are compiled, cached and given threads."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, Final

import numba
from numba.core.imputils import lower_constant
from numba.extending import NativeValue, models, register_model, unbox

from modules.kernels.cpu.kernel_cache import KernelCache

# Sums may be reordered, so that they vectorise. Infinities and NaN keep their meaning.
VECTOR_MATH: Final = frozenset({"contract", "reassoc", "nsz"})

# Where OpenMP is missing, as on macOS, Numba's own thread pool aborts if two threads enter it.
THREAD_POOL: Final = threading.Lock()

_CONTAINER_QUOTA: Final = Path("/sys/fs/cgroup/cpu.max")


def compiled(parallel: bool = False, math: frozenset[str] = frozenset()) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator like `numba.njit`, which caches on disk."""

    def compile_lazily(function: Callable[..., Any]) -> Any:
        # The cache file is named after the function. Kernels inline each other, so any source change must rename it.
        function.__qualname__ += f"_{_sources_digest()}"
        kernel = numba.njit(function, parallel=parallel, fastmath=set(math), nogil=True, error_model="numpy")
        with suppress(RuntimeError):  # with no folder to write to, each start compiles it again
            kernel._cache = KernelCache(function)
        return kernel

    return compile_lazily


class CompileTimeType(numba.types.Dummy):  # type: ignore[misc]
    """The base of Numba's types for arguments that only choose what is compiled, and have no data."""

    def __init_subclass__(cls) -> None:
        register_model(cls)(models.OpaqueModel)
        unbox(cls)(lambda kind, value, unboxing: NativeValue(unboxing.context.get_dummy_value()))
        lower_constant(cls)(lambda context, builder, kind, value: context.get_dummy_value())


def use_threads(count: int) -> int:
    """Give the calling thread's kernels this many threads, at most one a core that the process may use."""
    # With OpenMP, Numba and torch share one pool of spinning threads. Two pools would fight over the cores.
    numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
    with suppress(OSError, ValueError):
        quota, period = map(int, _CONTAINER_QUOTA.read_text().split())
        count = min(count, max(quota // period, 1))
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
    return int(numba.get_num_threads())


@cache
def _sources_digest() -> str:
    """Return a digest of the source files that Numba compiles."""
    sources = sorted(path for name in ("cpu", "formats") for path in (Path(__file__).parents[1] / name).glob("*.py"))
    return sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:8]
