"""Record a small pass through transformers' code, with torch's ops between our kernels, and replay it without Python's.

It works as a CUDA graph does: every tensor of the recorded pass is kept, and a replay writes to the same memory.
"""

from collections.abc import Callable, Hashable
from functools import cache, partial
from itertools import groupby
from typing import Any, Final, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from modules.backends.contract import MAX_DRAFT_TOKENS, Logits
from modules.kernels.cpu.replays import Replays
from modules.kernels.cpu.steps import Step, bind
from modules.kernels.cpu.tape import EAGER, Stream, joined
from modules.kernels.ops import Batch, Forward, Pools
from modules.kernels.plans import HostArray, arrays_in, with_arrays

_MOST_ROWS: Final = MAX_DRAFT_TOKENS + 1
_ROWS_KEPT: Final = 64  # of all traces together, because each holds all of its activations
_READS_VALUES: Final = frozenset({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})
_HOST_READS: Final = (torch.Tensor.tolist, torch.Tensor.item, torch.Tensor.__bool__, torch.Tensor.__int__)


class _Trace(TorchDispatchMode, Stream):
    """Runs a pass, and notes each op."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_faithful = True
        """Whether no value has reached Python, where it might have chosen what to run."""
        self._calls: list[Callable[[], object] | NDArray[np.int64]] = []
        self._held: list[object] = []

    def launch(self, step: Step, tasks: int, *arguments: object, format: object = None) -> None:
        self._calls.append(words := bind(step, tasks, format, arguments))
        self._held.append(arguments)
        joined([words])()

    def from_host(self, compute: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        array = compute()
        self._calls.append(lambda: np.copyto(array, compute()))
        return array

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        self.is_faithful &= _READS_VALUES.isdisjoint(func.tags) or _indexes_by_place(func, args)
        outputs, inputs = _tensors(result), set(map(_storage, _tensors((args, kwargs))))
        if func._schema.is_mutable:
            self._calls.append(partial(func, *args, **kwargs))
        elif not inputs.issuperset(map(_storage, outputs)):  # a view needs no replay
            if writing := _out_variant(func):
                self._calls.append(partial(writing, *args, **kwargs, out=result))
            else:
                self._calls.append(lambda: torch._foreach_copy_(outputs, _tensors(func(*args, **kwargs))))
        return result

    def finish(self) -> list[Callable[[], object]]:
        """Return the calls that replay it. Our kernels' steps run together where no op of torch's comes between."""
        runs: Any = groupby(self._calls, callable)
        return [call for is_torch, run in runs for call in (run if is_torch else [joined(list(run))])]


class _HostReads(torch.overrides.TorchFunctionMode):
    """Notices the reads of a tensor's values that are no op."""

    def __init__(self, trace: _Trace) -> None:
        self._trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._trace.is_faithful &= func not in _HOST_READS
        return func(*args, **kwargs or {})


class _Traced(NamedTuple):
    inputs: list[HostArray]
    trace: _Trace
    calls: list[Callable[[], object]]
    logits: Logits


class Traces(Replays):
    """Replays the passes that decode or verify. Once a model's code proves to branch on values, every pass is eager."""

    def __init__(self) -> None:
        self.stream, self.is_on = EAGER, True
        self._traced: dict[Hashable, _Traced] = {}  # the least recently used first

    def run(self, forward: Forward[HostArray], batch: Batch[HostArray], pools: Pools[HostArray]) -> Logits:
        if not self.is_on or not len(batch.logit_rows) == len(batch.tokens) <= _MOST_ROWS:
            return forward(batch, pools)
        arrays = arrays_in(batch)
        key = (id(pools), *(array.shape for array in arrays))
        if traced := self._traced.pop(key, None):
            for target, array in zip(traced.inputs, arrays, strict=True):
                target[...] = array
            for call in traced.calls:
                call()
        else:
            traced = self._trace(forward, with_arrays(batch, (array.copy() for array in arrays)), pools)
        self._traced[key], self.is_on = traced, traced.trace.is_faithful
        while sum(len(each.logits) for each in self._traced.values()) > _ROWS_KEPT:
            del self._traced[next(iter(self._traced))]
        return traced.logits.copy()

    def _trace(self, forward: Forward[HostArray], batch: Batch[HostArray], pools: Pools[HostArray]) -> _Traced:
        self.stream = trace = _Trace()
        try:
            with _HostReads(trace), trace:
                logits = forward(batch, pools)
        finally:
            self.stream = EAGER
        return _Traced(inputs=arrays_in(batch), trace=trace, calls=trace.finish(), logits=logits)


def _indexes_by_place(func: Any, args: Any) -> bool:
    """Whether it is indexing whose result's shape does not depend on values, as it would with a mask."""
    return func is torch.ops.aten.index.Tensor and all(index.dtype == torch.int64 for index in _tensors(args[1]))


def _tensors(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


@cache
def _out_variant(func: Any) -> Any:
    """Return the overload that takes the same arguments and writes to `out`, if there is one."""
    wanted = [*((each.name, str(each.type)) for each in func._schema.arguments), ("out", "Tensor")]
    overloads = (getattr(func.overloadpacket, name) for name in func.overloadpacket.overloads())
    return next(
        (own for own in overloads if [(each.name, str(each.type)) for each in own._schema.arguments] == wanted), None
    )
