"""RWKV's feed-forward output. Squared ReLU zeroes most of its inputs, and their weights are never read."""

from typing import Any, Final

import numpy as np
import torch
from llvmlite import ir
from numba import get_num_threads, prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from modules.kernels.compiling import THREAD_POOL, compiled
from modules.kernels.matmul import Allocate, Floats, carried
from modules.kernels.vectors import I64, LANES, PANEL, Vectors

_AT_ONCE: Final = 6  # inputs whose weights are read side by side
_BLOCK: Final = 128  # inputs whose weights stay in the level-2 cache while the tokens take turns


class SparseMatrix:
    """Weights as [input, output], so that each input's lie together."""

    def __init__(self, weight: torch.Tensor, allocate: Allocate) -> None:
        self.rows, self.columns = weight.shape
        padded = torch.nn.functional.pad(weight, (0, 0, 0, -self.rows % PANEL))
        [array] = carried([padded.T])
        self.weights = allocate(array.shape, array.dtype)
        if array.dtype == np.uint16:  # these widen to the even ones and the odd ones
            for half in range(2):
                self.weights.reshape(-1, LANES, 2)[..., half] = array.reshape(-1, 2, LANES)[:, half]
        else:
            self.weights[:] = array
        self._parts = get_num_threads()

    def multiply(self, inputs: Floats) -> Floats:
        """`relu(inputs) ** 2 @ weights.T`"""
        outputs = np.zeros((len(inputs), self.weights.shape[1]), np.float32)
        with THREAD_POOL:
            _multiply(self.weights, inputs, outputs, self._parts)
        return np.ascontiguousarray(outputs[:, : self.rows])


@compiled(parallel=True)
def _multiply(weights: Any, inputs: Any, outputs: Any, parts: int) -> None:
    panels = outputs.shape[1] // PANEL
    for index in prange(parts):
        part = np.int64(index)
        _multiply_part(weights, inputs, outputs, part * panels // parts * PANEL, (part + 1) * panels // parts * PANEL)


@compiled()
def _multiply_part(weights: Any, inputs: Any, outputs: Any, low: int, high: int) -> None:
    """Each output adds its terms in order, so a row's result does not depend on the others."""
    (depth, width), block = weights.shape, _BLOCK if len(inputs) > 1 else len(weights)
    starts, values = np.zeros(block + 2 * _AT_ONCE, np.int64), np.zeros(block + _AT_ONCE, np.float32)
    for first in range(0, depth, block):
        for token in range(len(inputs)):
            count = 0
            for column in range(first, min(first + block, depth)):
                starts[count], values[count] = column * width, inputs[token, column] * inputs[token, column]
                count += not inputs[token, column] <= 0
            for spare in range(count, count + _AT_ONCE):
                starts[spare], values[spare] = starts[max(count - 1, 0)], 0
            for at in range(0, count, _AT_ONCE):
                _add_rows(weights, starts, values, outputs, at, token * width, low, high)


@intrinsic
def _add_rows(_: Any, weights: Any, starts: Any, values: Any, outputs: Any, at: Any, row: Any, low: Any, high: Any) -> Any:
    """Add the weights of some inputs, from `at` on, to outputs `low` to `high`, and prefetch the next ones'."""
    arrays, dtype = (weights, starts, values, outputs), weights.dtype

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> Any:
        vectors, (at, row, low, high) = Vectors(builder), arguments[4:]
        weights, starts, values, outputs = (
            context.make_array(kind)(context, builder, array).data for kind, array in zip(arrays, arguments, strict=False)
        )
        starts, values, outputs = vectors.at(starts, at), vectors.at(values, at), vectors.at(outputs, row)
        rows = [vectors.at(weights, builder.load(vectors.at(starts, index))) for index in range(2 * _AT_ONCE)]
        factors = [vectors.broadcast(vectors.at(values, index), vectors.floats) for index in range(_AT_ONCE)]
        with cgutils.for_range_slice(builder, low, high, I64(PANEL)) as (column, _):
            targets = [vectors.at(vectors.at(outputs, column), half, LANES) for half in range(2)]
            sums = [vectors.load(target, vectors.floats) for target in targets]
            for index, factor in enumerate(factors):
                vectors.prefetch(vectors.at(rows[_AT_ONCE + index], column))
                halves = vectors.widen(vectors.at(rows[index], column), dtype)
                sums = [vectors.multiply_add(half, factor, total) for half, total in zip(halves, sums, strict=True)]
            for total, target in zip(sums, targets, strict=True):
                vectors.store(total, target)
        return context.get_dummy_value()

    return types.void(*arrays, *[types.int64] * 4), emit
