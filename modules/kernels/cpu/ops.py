"""The op set on a CPU. Activations are float32."""

from collections.abc import Callable, Sequence
from math import prod
from pathlib import Path
from typing import Any, Final

import numpy as np
import torch
from numpy.typing import NDArray

from modules.core.memory import keep_freed_memory
from modules.kernels.cpu import attention, recurrence, rows
from modules.kernels.cpu.arena import Arena, aligned_empty
from modules.kernels.cpu.attention import BLOCK, SPAN, block_shape
from modules.kernels.cpu.compiling import THREAD_POOL
from modules.kernels.cpu.matmul import PanelMatrix
from modules.kernels.cpu.shortlist import ShortlistMatrix
from modules.kernels.cpu.sparse import SparseMatrix
from modules.kernels.cpu.vectors import HAS_FLOAT16, LANES, PANEL
from modules.kernels.formats.blocks import Part, dense
from modules.kernels.formats.contract import Floats
from modules.kernels.formats.floats import FLOAT16, FLOAT32
from modules.kernels.formats.int4 import INT4
from modules.kernels.formats.quantised import QuantisedFormat
from modules.kernels.ops import Batch, Matmul, Matrix
from modules.kernels.plans import AttentionPlan, HostArray, RecurrencePlan, RoPE, SequenceSlice, plan_attention

_CHUNK_WORK: Final = 1.2e11 if LANES == 16 else 3e10  # weights times tokens: about a second on two cores


class CpuOps:
    """Implements `Ops`, which documents each method."""

    device = torch.device("cpu")
    block_size = BLOCK
    sample = None
    saved_layout = f"panels of {PANEL}, version 2"

    def __init__(self, half_cache: bool = False) -> None:
        self._kv_format = FLOAT16 if half_cache and HAS_FLOAT16 else FLOAT32
        keep_freed_memory()
        self._arena = Arena()
        self._no_norms = np.empty(0, np.float32)

    def prefill_chunk(self, weights: int) -> int:
        return SPAN * min(max(round(_CHUNK_WORK / weights / SPAN), 1), 8)  # whole tiles and spans

    def run(
        self,
        forward: Callable[[Batch[HostArray, Any], HostArray], Floats],
        batch: Batch[HostArray, Any],
        pool: HostArray,
    ) -> Floats:
        return forward(batch, pool)

    def array(self, tensor: torch.Tensor) -> Floats:
        return tensor.float().numpy().copy()

    def matrix(self, parts: Sequence[Part]) -> PanelMatrix:
        return PanelMatrix.of(list(map(dense, parts)), self._arena.empty)

    def quantise(self, parts: Sequence[Part], format: QuantisedFormat) -> PanelMatrix:
        return PanelMatrix.of(list(map(dense, parts))).quantised(format, self._arena.empty)

    def restore(self, path: Path, format: QuantisedFormat) -> PanelMatrix:
        return PanelMatrix.restore(path, format, self._arena.empty)

    def sparse_matrix(self, weight: torch.Tensor) -> SparseMatrix:
        return SparseMatrix(weight, self._arena.empty)

    def self_draft(self, part: object) -> object:
        return part.quantised(INT4, self._arena.empty) if isinstance(part, PanelMatrix) else part

    def self_draft_head(self, head: Matmul[HostArray]) -> ShortlistMatrix:
        assert isinstance(head, PanelMatrix)
        return ShortlistMatrix(quantised=head.quantised(INT4, self._arena.empty), exact=head)

    def embed(self, matrix: Matrix[HostArray], tokens: NDArray[np.int64]) -> Floats:
        return matrix.gather(tokens)

    def linear(
        self, rows: Floats, matrix: Matmul[HostArray], bias: Floats | None = None, onto: Floats | None = None
    ) -> Floats:
        out = matrix.multiply(rows, onto)
        if bias is not None:
            out += bias
        return out

    def squared_relu_linear(self, rows: Floats, matrix: Matmul[HostArray]) -> Floats:
        return matrix.multiply(rows if isinstance(matrix, SparseMatrix) else np.square(np.maximum(rows, 0)))

    rms_norm = staticmethod(rows.rms_norm)
    layer_norm = staticmethod(rows.layer_norm)
    swiglu = staticmethod(rows.swiglu)
    sigmoid = staticmethod(rows.sigmoids)
    tanh = staticmethod(np.tanh)
    add = staticmethod(np.add)
    multiply = staticmethod(np.multiply)

    def lerp(self, start: Floats, end: Floats, weight: Floats) -> Floats:
        return start + (end - start) * weight

    def take(self, rows: Floats, indices: NDArray[np.int64]) -> Floats:
        return rows[indices]

    def to_host(self, array: Floats) -> Floats:
        return array

    def kv_block_bytes(self, layers: int, kv_heads: int, head_size: int) -> int:
        return self._kv_format.bits // 8 * prod(block_shape(layers, kv_heads, head_size))

    def kv_pool(self, blocks: int, layers: int, kv_heads: int, head_size: int) -> HostArray:
        """Allocate the blocks. The system commits their memory only when they are first written."""
        return aligned_empty((blocks, *block_shape(layers, kv_heads, head_size)), self._kv_format.dtype)

    def plan_attention(self, slices: Sequence[SequenceSlice], rope: RoPE) -> AttentionPlan[HostArray]:
        return plan_attention(slices, rope, BLOCK, SPAN)

    def attend(
        self,
        qkv: Floats,
        qk_norms: Floats | None,
        epsilon: float,
        window: int,
        pool: HostArray,
        layer: int,
        plan: AttentionPlan[HostArray],
    ) -> Floats:
        norms = self._no_norms if qk_norms is None else qk_norms
        with THREAD_POOL:
            attended: Floats = attention.attend(qkv, norms, epsilon, window, self._kv_format, pool, layer, *plan)
        return attended

    def state_pool(self, slots: int, layers: int, size: int) -> Floats:
        return aligned_empty((slots, layers, size), np.float32)

    def token_shift(
        self, rows: Floats, mixes: Floats, pool: Floats, layer: int, which: int, plan: RecurrencePlan[HostArray]
    ) -> Floats:
        shifted: Floats = recurrence.token_shift(rows, mixes, pool, layer, which, *plan)
        return shifted

    def wkv(
        self,
        rows: tuple[Floats, ...],
        vectors: Floats,
        heads: int,
        pool: Floats,
        layer: int,
        plan: RecurrencePlan[HostArray],
    ) -> Floats:
        if heads:
            with THREAD_POOL:
                out: Floats = recurrence.wkv_in_heads(rows, vectors, heads, pool, layer, *plan)
        else:
            out = recurrence.wkv_4(rows, vectors, pool, layer, *plan)
        return out
