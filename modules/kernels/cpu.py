"""The op set on a CPU: NumPy arrays in float32, and Numba kernels."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from modules.kernels import attention, rows
from modules.kernels.attention import BLOCK, SPAN, pool_shape
from modules.kernels.compiling import THREAD_POOL
from modules.kernels.matmul import Floats, Matrix, aligned_empty
from modules.kernels.ops import Extent, Rotary


class _Plan(NamedTuple):
    cos: Floats
    sin: Floats
    slots: NDArray[np.int64]
    spans: NDArray[np.int64]
    tables: NDArray[np.int64]


class CpuOps:
    block_size = BLOCK

    def array(self, tensor: torch.Tensor) -> Floats:
        return tensor.float().numpy().copy()

    def matrix(self, parts: Sequence[torch.Tensor]) -> Matrix:
        return Matrix(parts)

    def block_bytes(self, layers: int, key_heads: int, head_size: int) -> int:
        return 4 * prod(pool_shape(layers, key_heads, head_size))

    def pool(self, blocks: int, layers: int, key_heads: int, head_size: int) -> Floats:
        """The system gives it memory only as blocks are first written."""
        return aligned_empty((blocks, *pool_shape(layers, key_heads, head_size)), np.float32)

    def plan(self, extents: Sequence[Extent], rotary: Rotary) -> _Plan:
        tables = np.zeros((len(extents), max(len(extent.blocks) for extent in extents)), np.int64)
        places: list[tuple[int, int]] = []
        spans = []
        for row, (position, count, blocks) in enumerate(extents):
            tables[row, : len(blocks)] = blocks
            spans += [(len(places) + at, min(SPAN, count - at), position + at, row) for at in range(0, count, SPAN)]
            places += [(row, position + at) for at in range(count)]
        table_rows, positions = np.array(places, np.int64).T
        angles = positions[:, None].astype(np.float32) * rotary.frequencies.numpy()
        cos, sin = (turn(angles) * np.float32(rotary.scale) for turn in (np.cos, np.sin))
        slots = tables[table_rows, positions // BLOCK] * BLOCK + positions % BLOCK
        return _Plan(cos, sin, slots, np.array(spans, np.int64), tables)

    def embed(self, matrix: Matrix, tokens: Sequence[int]) -> Floats:
        return matrix.gather(np.array(tokens, np.int64))

    def linear(self, rows: Floats, matrix: Matrix, bias: Floats | None = None) -> Floats:
        out = matrix.multiply(rows)
        if bias is not None:
            out += bias
        return out

    rms_norm = staticmethod(rows.rms_norm)
    swiglu = staticmethod(rows.swiglu)

    def attend(
        self, qkv: Floats, norms: Floats | None, epsilon: float, window: int, pool: Floats, layer: int, plan: _Plan
    ) -> Floats:
        size = 2 * plan.cos.shape[1]
        heads = qkv.reshape(len(qkv), -1, size)
        norms = np.empty((0, size), np.float32) if norms is None else norms.reshape(2, size)
        attention.rotate_and_store(heads, norms, epsilon, plan.cos, plan.sin, pool, layer, plan.slots)
        out = np.empty((len(qkv), heads.shape[1] - 2 * pool.shape[2], size), np.float32)
        with THREAD_POOL:
            attention.attend(heads, pool, layer, window, plan.spans, plan.tables, out)
        return out.reshape(len(qkv), -1)

    def to_host(self, rows: Floats) -> Floats:
        return rows
