"""Steps: kernels whose work is split into tasks, and the one parallel region that runs a list of them.

Each thread takes a contiguous share of a step's tasks, and then steals what the others have not begun. The next step
begins when all tasks are done, not when all threads have arrived. So a slow, late or absent thread delays nobody, and
any threading layer will do.
"""

import ctypes
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, Final

import numpy as np
from llvmlite import binding, ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from modules.kernels.cpu.compiling import CompileTimeType, compiled
from modules.kernels.cpu.vectors import FEATURES, I32, I64, Vectors

_HEADER: Final = 2  # words before a bound step's arguments: its entry point, and its number of tasks
_ENTRY: Final = ir.FunctionType(I32, [I64.as_pointer(), I64])  # arguments and task, to Numba's status code
_SPINS: Final = 1000  # before a waiting thread offers its core to others
_PADDING: Final = 16  # words between two threads' counters, so that they share no cache line

if sys.platform == "win32":
    _YIELD = ctypes.windll.kernel32.SwitchToThread
else:
    _YIELD = ctypes.CDLL(None).sched_yield
binding.add_symbol("tokenloom_yield", ctypes.cast(_YIELD, ctypes.c_void_p).value)


class Step:
    """A kernel that takes a task's number first. Its tasks may run in any order, and on any thread."""

    def __init__(self, function: Callable[..., None], math: frozenset[str]) -> None:
        self._numba_type_ = _StepType(f"{function.__module__}:{function.__name__}")
        self.kernel = compiled(math=math)(function)


def step(math: frozenset[str] = frozenset()) -> Callable[[Callable[..., None]], Step]:
    """Return a decorator that makes a module's function a step."""
    return lambda function: Step(function, math)


class _StepType(CompileTimeType):
    """Numba's type of a step. It holds only the name, so that it is the same key to the kernel cache at each start."""

    @property
    def kernel(self) -> Any:
        module, name = self.name.split(":")
        return getattr(import_module(module), name).kernel


@compiled()
def bind(step: Any, tasks: int, format: Any, arguments: Any) -> Any:
    """Return a step and its arguments as words, which do not keep the arrays alive. A `format` is passed first."""
    words = np.empty(_HEADER + _word_count(arguments), np.int64)
    words[0], words[1] = _entry_point(step, format, arguments), tasks
    _store(arguments, words[_HEADER:])
    return words


@compiled(parallel=True)
def run_steps(words: Any, starts: Any, threads: int) -> bool:
    """Run the bound steps that begin at `starts`, in order. Returns whether every task could allocate its memory."""
    counters, failed = np.empty((threads + 1, len(starts) + _PADDING), np.int64), np.empty(threads, np.bool_)
    _clear(counters.ravel())
    for thread in prange(threads):
        failed[thread] = _work(words, starts, counters, np.int64(thread))
    return True not in failed


@compiled()
def _clear(counters: Any) -> None:
    counters[:] = 0  # in a parallel kernel, this would be a region of its own


@compiled()
def _work(words: Any, starts: Any, counters: Any, thread: int) -> bool:
    """Do one thread's part. `counters` has the tasks begun of each thread's share, and in its last row those done."""
    threads, failed = len(counters) - 1, False
    for index, start in enumerate(starts):
        tasks, done = words[start + 1], 0
        for turn in range(threads):
            owner = (thread + turn) % threads
            first, end = -(-tasks * owner // threads), -(-tasks * (owner + 1) // threads)
            while first + _read(counters[owner], index) < end:
                task = first + _add(counters[owner], index, 1)
                if task < end:
                    failed |= _call(words[start], words[start + _HEADER :], task) != 0
                    done += 1
        if done:
            _add(counters[threads], index, done)
        spins = 0
        while _read(counters[threads], index) < tasks:
            spins += 1
            _wait(spins > _SPINS)
    return failed


def _address(context: Any, builder: ir.IRBuilder, kind: Any, array: ir.Value, index: ir.Value | None = None) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [index or I64(0)])


@intrinsic
def _word_count(_: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> Any:
        return I64(-(-context.get_abi_sizeof(values[0].type) // 8))

    return types.int64(arguments), emit


@intrinsic
def _store(_: Any, arguments: Any, words: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> Any:
        def borrowed(kind: Any, value: ir.Value) -> ir.Value:
            """Drop each array's reference count, which all threads would otherwise fight over."""
            if isinstance(kind, types.BaseTuple):
                return context.make_tuple(
                    builder, kind, list(map(borrowed, kind, cgutils.unpack_tuple(builder, value)))
                )
            if not isinstance(kind, types.Array):
                return value
            array = context.make_array(kind)(context, builder, value)
            array.meminfo, array.parent = array.meminfo.type(None), array.parent.type(None)
            return array._getvalue()

        Vectors(builder).store(borrowed(arguments, values[0]), _address(context, builder, words, values[1]))
        return context.get_dummy_value()

    return types.void(arguments, words), emit


@intrinsic
def _entry_point(_: Any, step: Any, format: Any, arguments: Any) -> Any:
    """Return the address of a function that loads stored arguments, and runs one task."""
    formats = () if format == types.none else (format,)
    kinds = (types.int64, *formats, *arguments)
    step.kernel.compile(kinds)
    kernel = step.kernel.overloads[kinds]

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> Any:
        entry = ir.Function(builder.module, _ENTRY, builder.module.get_unique_name("entry"))
        entry.linkage, inner = "internal", ir.IRBuilder(entry.append_basic_block())
        stored = cgutils.unpack_tuple(inner, Vectors(inner).load(entry.args[0], values[2].type))
        passed = [entry.args[1], *(context.get_dummy_value() for _ in formats), *stored]
        context.add_linking_libs([kernel.library])
        status, _ = context.call_internal_no_propagate(inner, kernel.fndesc, kernel.signature, passed)
        inner.ret(inner.zext(status.is_error, I32))
        return builder.ptrtoint(entry, I64)

    return types.int64(step, format, arguments), emit


@intrinsic
def _call(_: Any, entry: Any, words: Any, task: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> Any:
        function = builder.inttoptr(values[0], _ENTRY.as_pointer())
        return builder.call(function, [_address(context, builder, words, values[1]), values[2]])

    return types.int32(types.int64, words, types.int64), emit


@intrinsic
def _add(_: Any, counters: Any, index: Any, amount: Any) -> Any:
    """Add to a counter atomically, and return its value before."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> Any:
        return builder.atomic_rmw("add", _address(context, builder, counters, *values[:2]), values[2], "acq_rel")

    return types.int64(counters, types.int64, types.int64), emit


@intrinsic
def _read(_: Any, counters: Any, index: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> Any:
        return builder.load_atomic(_address(context, builder, counters, *values), "acquire", 8)

    return types.int64(counters, types.int64), emit


@intrinsic
def _wait(_: Any, yields: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> Any:
        if "sse2" in FEATURES:
            Vectors(builder).call("llvm.x86.sse2.pause", ir.VoidType())
        with builder.if_then(values[0]):
            Vectors(builder).call("tokenloom_yield", I32)
        return context.get_dummy_value()

    return types.void(types.boolean), emit
