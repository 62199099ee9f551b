"""RWKV's feed-forward output. Squared ReLU zeroes most of its inputs, and their weights are never read."""

from typing import Any, Final

import numpy as np
import torch
from llvmlite import ir
from numba import from_dtype, prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from modules.kernels.cpu.compiling import THREAD_POOL, compiled
from modules.kernels.cpu.matmul import Allocate, Floats, carried
from modules.kernels.cpu.vectors import I64, LANES, PANEL, Vectors, halves

_AT_ONCE: Final = 4  # inputs whose weights are read side by side
_STRANDS: Final = 8  # ranges of inputs that are summed apart. With one a thread, the threads would change the result
_TOKENS: Final = 48
_BLOCK_BYTES: Final = 384 * 1024  # weights that stay in the cache while the tokens take turns


class SparseMatrix:
    """Weights as [input, output], so that each input's lie together."""

    def __init__(self, weight: torch.Tensor, allocate: Allocate) -> None:
        self.rows, self.columns = weight.shape
        padded = torch.nn.functional.pad(weight, (0, 0, 0, -self.rows % PANEL))
        [array] = carried([padded.T])
        self.weights = allocate(array.shape, array.dtype)
        order = np.argsort(np.ravel(halves(from_dtype(array.dtype))))  # so that they widen in their own order
        np.take(array.reshape(-1, PANEL), order, axis=1, out=self.weights.reshape(-1, PANEL), mode="clip")

    def multiply(self, inputs: Floats) -> Floats:
        """`relu(inputs) ** 2 @ weights.T`"""
        sums = np.empty((_STRANDS, len(inputs), self.weights.shape[1]), np.float32)
        with THREAD_POOL:
            _multiply(self.weights, inputs, sums)
        return np.ascontiguousarray(sums.sum(0)[:, : self.rows])


@compiled(parallel=True)
def _multiply(weights: Any, inputs: Any, sums: Any) -> None:
    groups = -(-len(inputs) // _TOKENS)
    for item in prange(_STRANDS * groups):
        strand, group = divmod(np.int64(item), groups)
        tokens = slice(group * _TOKENS, (group + 1) * _TOKENS)
        low, high = strand * len(weights) // _STRANDS, (strand + 1) * len(weights) // _STRANDS
        _add_strand(weights, inputs[tokens], sums[strand, tokens], low, high)


@compiled()
def _add_strand(weights: Any, inputs: Any, sums: Any, low: int, high: int) -> None:
    """Each output adds its terms in order, so a row's result does not depend on the others."""
    block = max(_BLOCK_BYTES // weights[0].nbytes, _AT_ONCE) if len(inputs) > 1 else len(weights)
    starts, values = np.zeros(block + 2 * _AT_ONCE, np.int64), np.zeros(block + 2 * _AT_ONCE, np.float32)
    sums[:] = 0
    for first in range(low, high, block):
        for token in range(len(inputs)):
            count = 0
            for column in range(first, min(first + block, high)):
                starts[count], values[count] = column * weights.shape[1], inputs[token, column] * inputs[token, column]
                count += not inputs[token, column] <= 0
            for spare in range(count, count + 2 * _AT_ONCE):
                starts[spare], values[spare] = starts[max(count - 1, 0)], 0
            for at in range(0, count, _AT_ONCE):
                _add_rows(weights, starts, values, sums[token], at, sums.shape[1])


@intrinsic
def _add_rows(_: Any, weights: Any, starts: Any, values: Any, outputs: Any, at: Any, width: Any) -> Any:
    """Add the weights of some inputs, from `at` on, to the outputs, and prefetch the next ones'."""
    arrays, dtype = (weights, starts, values, outputs), weights.dtype

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> Any:
        vectors, (at, width) = Vectors(builder), arguments[4:]
        weights, starts, values, outputs = (
            context.make_array(kind)(context, builder, array).data
            for kind, array in zip(arrays, arguments, strict=False)
        )
        starts, values = vectors.at(starts, at), vectors.at(values, at)
        rows = [vectors.at(weights, builder.load(vectors.at(starts, index))) for index in range(2 * _AT_ONCE)]
        factors = [vectors.broadcast(vectors.at(values, index), vectors.floats) for index in range(_AT_ONCE)]
        with cgutils.for_range_slice(builder, I64(0), width, I64(PANEL)) as (column, _):
            targets = [vectors.at(vectors.at(outputs, column), half, LANES) for half in range(2)]
            sums = [vectors.load(target, vectors.floats) for target in targets]
            for index, factor in enumerate(factors):
                vectors.prefetch(vectors.at(rows[_AT_ONCE + index], column))
                parts = vectors.widen(vectors.at(rows[index], column), dtype)
                sums = [vectors.multiply_add(part, factor, total) for part, total in zip(parts, sums, strict=True)]
            for total, target in zip(sums, targets, strict=True):
                vectors.store(total, target)
        return context.get_dummy_value()

    return types.void(*arrays, types.int64, types.int64), emit
