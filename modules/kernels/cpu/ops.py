"""The op set on a CPU: NumPy arrays in float32, and Numba kernels."""

from collections.abc import Callable, Sequence
from math import prod
from pathlib import Path
from typing import Any, Final

import numpy as np
import torch
from numpy.typing import NDArray

from modules.kernels.checksums import load_arrays, save_arrays
from modules.kernels.cpu import attention, recurrence, rows
from modules.kernels.cpu.arena import Arena, aligned_empty
from modules.kernels.cpu.attention import BLOCK, SPAN, pool_shape
from modules.kernels.cpu.compiling import THREAD_POOL
from modules.kernels.cpu.matmul import Floats, Matrix
from modules.kernels.cpu.shortlist import ShortlistMatrix
from modules.kernels.cpu.sparse import SparseMatrix
from modules.kernels.cpu.vectors import HAS_FLOAT16, LANES, PANEL
from modules.kernels.ops import Extent, Rotary
from modules.kernels.plans import AttentionPlan, plan_attention

_CHUNK_WORK: Final = 1.2e11 if LANES == 16 else 3e10  # weights times tokens: about a second on two cores


class CpuOps:
    device = torch.device("cpu")
    block_size = BLOCK
    sample = None
    quantised_format = f"panels of {PANEL}, version 2"

    def __init__(self, half_cache: bool = False) -> None:
        self._cache_type = np.dtype(np.int16 if half_cache and HAS_FLOAT16 else np.float32)
        self._arena = Arena()
        self._no_norms = np.empty(0, np.float32)

    def array(self, tensor: torch.Tensor) -> Floats:
        return tensor.float().numpy().copy()

    def matrix(self, parts: Sequence[torch.Tensor], bits: int | None = None) -> Matrix:
        return Matrix.of(parts).quantised(bits, self._arena.empty) if bits else Matrix.of(parts, self._arena.empty)

    def sparse_matrix(self, weight: torch.Tensor) -> SparseMatrix:
        return SparseMatrix(weight, self._arena.empty)

    def rough(self, part: Any) -> Any:
        return part.quantised(4, self._arena.empty) if isinstance(part, Matrix) else part

    def rough_head(self, head: Matrix) -> ShortlistMatrix:
        return ShortlistMatrix(self.rough(head), head)

    def save(self, matrix: Matrix, path: Path) -> None:
        save_arrays(path, [np.asarray(part) for part in (matrix.panels, matrix.rows, matrix.sizes)])

    def restore(self, path: Path) -> Matrix:
        stored, count, sizes = load_arrays(path, 3)
        panels = self._arena.empty(stored.shape, stored.dtype)
        panels[:] = stored
        return Matrix(panels, int(count), sizes)

    def chunk(self, weights: int) -> int:
        return SPAN * min(max(round(_CHUNK_WORK / weights / SPAN), 1), 8)  # whole tiles and spans

    def run(self, forward: Callable[[Any, Any], Floats], batch: Any, pool: Any) -> Floats:
        return forward(batch, pool)

    def embed(self, matrix: Matrix, tokens: NDArray[np.int64]) -> Floats:
        return matrix.gather(tokens)

    def linear(self, rows: Floats, matrix: Matrix, bias: Floats | None = None, onto: Floats | None = None) -> Floats:
        out = matrix.multiply(rows, onto)
        if bias is not None:
            out += bias
        return out

    def squared_relu_linear(self, rows: Floats, matrix: Matrix | SparseMatrix) -> Floats:
        return matrix.multiply(rows if isinstance(matrix, SparseMatrix) else np.square(np.maximum(rows, 0)))

    rms_norm = staticmethod(rows.rms_norm)
    layer_norm = staticmethod(rows.layer_norm)
    swiglu = staticmethod(rows.swiglu)
    sigmoid = staticmethod(rows.sigmoids)
    tanh = staticmethod(np.tanh)

    def to_host(self, array: Floats) -> Floats:
        return array

    def block_bytes(self, layers: int, key_heads: int, head_size: int) -> int:
        return self._cache_type.itemsize * prod(pool_shape(layers, key_heads, head_size))

    def pool(self, blocks: int, layers: int, key_heads: int, head_size: int) -> NDArray[Any]:
        """The system gives it memory only as blocks are first written."""
        return aligned_empty((blocks, *pool_shape(layers, key_heads, head_size)), self._cache_type)

    def plan(self, extents: Sequence[Extent], rotary: Rotary) -> AttentionPlan:
        return plan_attention(extents, rotary, BLOCK, SPAN)

    def attend(
        self, qkv: Floats, norms: Floats | None, epsilon: float, window: int, pool: Any, layer: int, plan: Any
    ) -> Floats:
        norms = self._no_norms if norms is None else norms
        with THREAD_POOL:
            mixed: Floats = attention.attend(qkv, norms, epsilon, window, pool, layer, *plan)
        return mixed

    def states(self, slots: int, layers: int, size: int) -> Floats:
        return aligned_empty((slots, layers, size), np.float32)

    def shift(self, rows: Floats, shares: Floats, pool: Floats, layer: int, which: int, plan: Any) -> Any:
        return recurrence.shift(rows, shares, pool, layer, which, *plan)

    def recur(self, rows: tuple[Floats, ...], vectors: Floats, heads: int, pool: Floats, layer: int, plan: Any) -> Any:
        if not heads:
            return recurrence.recur_4(rows, vectors, pool, layer, *plan)
        with THREAD_POOL:
            return recurrence.recur_in_heads(rows, vectors, heads, pool, layer, *plan)
