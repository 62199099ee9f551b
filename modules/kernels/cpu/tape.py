"""Record a pass's steps once, and replay them in one compiled call, as a CUDA graph does."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, Final

import numba
import numpy as np
from numpy.typing import DTypeLike, NDArray

from modules.kernels.cpu.arena import aligned_empty
from modules.kernels.cpu.compiling import THREAD_POOL
from modules.kernels.cpu.steps import Step, bind, run_steps

_FIRST: Final = np.zeros(1, np.int64)


class Stream:
    """Where ops send their work. This one does it at once."""

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
        return np.empty(shape, dtype)

    def launch(self, step: Step, tasks: int, *arguments: object, format: object = None) -> None:
        """Run a step's tasks. If there is a weight `format`, it is the step's first argument."""
        _run(bind(step, tasks, format, arguments), _FIRST)

    def from_host(self, compute: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        """Return an array that Python computes, from nothing but the batch."""
        return compute()


EAGER: Final = Stream()


class Scratch:
    """The buffers for activations that a model's tapes share. Each lives as long as a tape uses it."""

    def __init__(self) -> None:
        self.buffers: weakref.WeakValueDictionary[int, NDArray[np.uint8]] = weakref.WeakValueDictionary()

    def allocate(self, size: int) -> NDArray[np.uint8]:
        buffer = aligned_empty((size,), np.uint8)
        self.buffers[id(buffer)] = buffer
        return buffer


class Tape(Stream):
    """A stream that records. Its arrays have no values until `replay`, so only steps may read or write them."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._free: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)
        for buffer in scratch.buffers.values():
            self._free[len(buffer)].append(buffer)
        self._held: dict[int, object] = {}  # all that the steps point into
        self._steps: list[NDArray[np.int64]] = []
        self._host_arrays: list[tuple[NDArray[Any], Callable[[], NDArray[Any]]]] = []

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
        """Return an array whose buffer serves later steps once the forward has dropped it."""
        count = prod(shape)
        size = 1 << (count * np.dtype(dtype).itemsize - 1).bit_length()
        free = self._free[size]
        buffer = free.pop() if free else self._scratch.allocate(size)
        self._held[id(buffer)] = buffer
        lease = np.frombuffer(buffer.data, dtype, count)  # the base of every view, so it outlives them all
        weakref.finalize(lease, free.append, buffer)
        return lease.reshape(shape)

    def launch(self, step: Step, tasks: int, *arguments: object, format: object = None) -> None:
        if tasks:
            self._steps.append(bind(step, tasks, format, arguments))
            self._hold(arguments)

    def from_host(self, compute: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        self._host_arrays.append((array := compute(), compute))
        return array

    def finish(self) -> None:
        """End the recording."""
        self._run_steps = joined(self._steps)
        del self._steps, self._free

    def replay(self) -> None:
        for array, compute in self._host_arrays:
            array[...] = compute()
        self._run_steps()

    def _hold(self, arguments: tuple[object, ...]) -> None:
        for each in arguments:
            if isinstance(each, tuple):
                self._hold(each)
            elif isinstance(each, np.ndarray) and not isinstance(getattr(each.base, "base", None), memoryview):
                self._held[id(each)] = each


def joined(steps: list[NDArray[np.int64]]) -> Callable[[], None]:
    """Return a function that runs bound steps in order, in one parallel region."""
    return partial(_run, np.concatenate(steps), np.cumsum([0, *map(len, steps[:-1])]))


def _run(words: NDArray[np.int64], starts: NDArray[np.int64]) -> None:
    with THREAD_POOL:
        if not run_steps(words, starts, numba.get_num_threads()):
            raise MemoryError("a kernel could not allocate its memory")
