"""A sparse matmul for RWKV's channel mix. Squared ReLU zeroes most inputs, and their weights are never read."""

from typing import Any, Final

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from modules.kernels.cpu.compiling import compiled
from modules.kernels.cpu.matmul import CpuMatrix
from modules.kernels.cpu.steps import step
from modules.kernels.cpu.tape import Stream
from modules.kernels.cpu.vectors import I64, LANES, PANEL, Vectors
from modules.kernels.formats.contract import Allocate, Floats
from modules.kernels.formats.registry import exact_format

_AT_ONCE: Final = 4  # inputs whose weights are read side by side
_SPLITS: Final = 8  # split-K ranges of inputs. The count is fixed, so that the threads do not change the result
_TOKENS: Final = 48
_BLOCK_BYTES: Final = 384 * 1024  # weights that stay in the cache while the tokens take turns


class SparseMatrix(CpuMatrix):
    """Weights as [input, output], so that each input's lie together."""

    def __init__(self, weight: torch.Tensor, allocate: Allocate) -> None:
        self.rows, self.columns = weight.shape
        padded = torch.nn.functional.pad(weight, (0, 0, 0, -self.rows % PANEL))
        self._format = exact_format([weight])
        array = self._format.to_numpy(padded.T)
        self.weights = allocate(array.shape, array.dtype)
        order = np.argsort(np.ravel(self._format.halves()))  # undo the order in which the format unpacks rows
        np.take(array.reshape(-1, PANEL), order, axis=1, out=self.weights.reshape(-1, PANEL), mode="clip")

    def multiply_into(self, stream: Stream, inputs: Floats, outputs: Floats, first: int, add: bool) -> None:
        """Write `relu(inputs) ** 2 @ weights.T`."""
        assert not first and not add
        sums = stream.empty((_SPLITS, len(inputs), self.weights.shape[1]))
        stream.launch(_matmul, _SPLITS * -(-len(inputs) // _TOKENS), self.weights, inputs, sums, format=self._format)
        stream.launch(_merge_splits, len(inputs), sums, outputs)


@step()
def _matmul(task: int, format: Any, weights: Any, inputs: Any, sums: Any) -> None:
    split, group = divmod(task, -(-len(inputs) // _TOKENS))
    tokens = slice(group * _TOKENS, (group + 1) * _TOKENS)
    low, high = split * len(weights) // _SPLITS, (split + 1) * len(weights) // _SPLITS
    _add_split(format, weights, inputs[tokens], sums[split, tokens], low, high)


@step()
def _merge_splits(row: int, sums: Any, out: Any) -> None:
    out[row] = 0
    for split in range(_SPLITS):
        for at in range(out.shape[1]):
            out[row, at] += sums[split, row, at]


@compiled()
def _add_split(format: Any, weights: Any, inputs: Any, sums: Any, low: int, high: int) -> None:
    """Sum the inputs from `low` to `high`. Terms are added in order, so rows do not affect each other."""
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
                _add_rows(format, weights, starts, values, sums[token], at, sums.shape[1])


@intrinsic
def _add_rows(_: Any, format: Any, weights: Any, starts: Any, values: Any, outputs: Any, at: Any, width: Any) -> Any:
    """Add the weights of some inputs, from `at` on, to the outputs, and prefetch the next ones'."""
    arrays = (weights, starts, values, outputs)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> Any:
        vectors, (at, width) = Vectors(builder), arguments[5:]
        weights, starts, values, outputs = (
            context.make_array(kind)(context, builder, array).data
            for kind, array in zip(arrays, arguments[1:5], strict=True)
        )
        starts, values = vectors.at(starts, at), vectors.at(values, at)
        rows = [vectors.at(weights, builder.load(vectors.at(starts, index))) for index in range(2 * _AT_ONCE)]
        factors = [vectors.broadcast(vectors.at(values, index), vectors.floats) for index in range(_AT_ONCE)]
        with cgutils.for_range_slice(builder, I64(0), width, I64(PANEL)) as (column, _):
            targets = [vectors.at(vectors.at(outputs, column), half, LANES) for half in range(2)]
            sums = [vectors.load(target, vectors.floats) for target in targets]
            for index, factor in enumerate(factors):
                vectors.prefetch(vectors.at(rows[_AT_ONCE + index], column))
                parts = format.kind().emit_load(vectors, vectors.at(rows[index], column))
                sums = [vectors.multiply_add(part, factor, total) for part, total in zip(parts, sums, strict=True)]
            for total, target in zip(sums, targets, strict=True):
                vectors.store(total, target)
        return context.get_dummy_value()

    return types.void(format, *arrays, types.int64, types.int64), emit
