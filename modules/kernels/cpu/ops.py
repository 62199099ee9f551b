"""The op set on a CPU. Activations are float32."""

from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import Any, Final, cast

import numpy as np
import torch
from numpy.typing import NDArray

from modules.core.memory import keep_freed_memory
from modules.kernels.cpu import attention, recurrence
from modules.kernels.cpu import rows as row_ops
from modules.kernels.cpu.arena import Arena, aligned_empty
from modules.kernels.cpu.attention import BLOCK, SPAN, block_shape
from modules.kernels.cpu.experts import mix_experts
from modules.kernels.cpu.matmul import CpuMatrix, MixedMatrix, PanelMatrix, stack
from modules.kernels.cpu.replays import Forward, Replays
from modules.kernels.cpu.rows import by_rows
from modules.kernels.cpu.shortlist import ShortlistMatrix
from modules.kernels.cpu.sparse import SparseMatrix
from modules.kernels.cpu.tape import EAGER, Stream
from modules.kernels.cpu.vectors import HAS_FLOAT16, LANES, PANEL
from modules.kernels.formats.blocks import Part, dense
from modules.kernels.formats.contract import Floats
from modules.kernels.formats.floats import FLOAT16, FLOAT32
from modules.kernels.formats.int4 import INT4
from modules.kernels.formats.quantised import QuantisedFormat
from modules.kernels.ops import Batch, Experts, Matmul, Matrix
from modules.kernels.plans import AttentionPlan, HostArray, RecurrencePlan, RoPE, SequenceSlice, plan_attention

_CHUNK_WORK: Final = 1.2e11 if LANES == 16 else 3e10  # weights times tokens: about a second on two cores
_FEW_BITS: Final = 5  # a head with no more gains nothing from a 4-bit shortlist


class CpuOps:
    """Implements `Ops`, which documents each method."""

    device = torch.device("cpu")
    block_size = BLOCK
    sample = None
    saved_layout = f"panels of {PANEL}, version 2"

    def __init__(self, half_cache: bool = False) -> None:
        self._kv_format = FLOAT16 if half_cache and HAS_FLOAT16 else FLOAT32
        keep_freed_memory()
        self._arena, self._replays = Arena(), Replays()
        self._no_norms = np.empty(0, np.float32)

    def prefill_chunk(self, weights: int) -> int:
        return SPAN * min(max(round(_CHUNK_WORK / weights / SPAN), 1), 8)  # whole tiles and spans

    def run(self, forward: Forward, batch: Batch[HostArray, Any], pool: HostArray) -> Floats:
        return self._replays.run(forward, batch, pool)

    def array(self, tensor: torch.Tensor) -> Floats:
        return tensor.float().numpy().copy()

    def matrix(self, parts: Sequence[Part]) -> PanelMatrix | MixedMatrix:
        return stack(parts, self._arena.empty)

    def quantise(self, parts: Sequence[Part], format: QuantisedFormat) -> PanelMatrix:
        return PanelMatrix.of(list(map(dense, parts))).quantised(format, self._arena.empty)

    def restore(self, path: Path, format: QuantisedFormat) -> PanelMatrix:
        return PanelMatrix.restore(path, format, self._arena.empty)

    def sparse_matrix(self, weight: torch.Tensor) -> SparseMatrix:
        return SparseMatrix(weight, self._arena.empty)

    def self_draft(self, part: object) -> object:
        return part.quantised(INT4, self._arena.empty) if isinstance(part, PanelMatrix) else part

    def draft_head(self, head: Matmul[HostArray]) -> Matmul[HostArray]:
        if not isinstance(head, PanelMatrix) or head.format.bits <= _FEW_BITS:
            return head
        return ShortlistMatrix(quantised=head.quantised(INT4, self._arena.empty), exact=head)

    def embed(self, matrix: Matrix[HostArray], tokens: NDArray[np.int64]) -> Floats:
        return self._stream.from_host(lambda: matrix.gather(tokens))

    def linear(
        self, rows: Floats, matrix: Matmul[HostArray], bias: Floats | None = None, onto: Floats | None = None
    ) -> Floats:
        out = cast(CpuMatrix, matrix).multiply(rows, onto, self._stream)
        if bias is not None:
            row_ops.place(self._stream, bias[None], out, 0, add=True)
        return out

    def squared_relu_linear(self, rows: Floats, matrix: Matmul[HostArray]) -> Floats:
        is_sparse = isinstance(matrix, SparseMatrix)
        return self.linear(rows if is_sparse else by_rows(self._stream, row_ops.squared_relu, rows), matrix)

    def rms_norm(self, rows: Floats, weight: Floats, epsilon: float) -> Floats:
        return by_rows(self._stream, row_ops.rms_norm, rows, weight, epsilon)

    def layer_norm(self, rows: Floats, weight_and_bias: Floats, epsilon: float) -> Floats:
        return by_rows(self._stream, row_ops.layer_norm, rows, weight_and_bias, epsilon)

    def swiglu(self, rows: Floats) -> Floats:
        return row_ops.gate(self._stream, row_ops.swiglu, rows)

    def geglu(self, rows: Floats) -> Floats:
        return row_ops.gate(self._stream, row_ops.geglu, rows)

    def scale(self, rows: Floats, factor: float) -> Floats:
        return by_rows(self._stream, row_ops.scale, rows, np.float32(factor))

    def mix_experts(self, rows: Floats, router_logits: Floats, experts: Experts[HostArray]) -> Floats:
        return mix_experts(self._stream, rows, router_logits, experts)

    def sigmoid(self, rows: Floats) -> Floats:
        return by_rows(self._stream, row_ops.sigmoids, rows)

    def tanh(self, rows: Floats) -> Floats:
        return by_rows(self._stream, row_ops.tanh, rows)

    def add(self, left: Floats, right: Floats) -> Floats:
        return by_rows(self._stream, row_ops.add, left, right)

    def multiply(self, left: Floats, right: Floats) -> Floats:
        return by_rows(self._stream, row_ops.multiply, left, right)

    def lerp(self, start: Floats, end: Floats, weight: Floats) -> Floats:
        return by_rows(self._stream, row_ops.lerp, start, end, weight)

    def take(self, rows: Floats, indices: NDArray[np.int64]) -> Floats:
        return row_ops.take(self._stream, rows, indices)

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
        return attention.attend(self._stream, qkv, norms, epsilon, window, self._kv_format, pool, layer, plan)

    def move_token(self, pool: HostArray, source: int, target: int, head_size: int) -> None:
        EAGER.launch(attention.move_token, pool.shape[1] * pool.shape[2], pool, source, target, head_size)

    def state_pool(self, slots: int, layers: int, size: int) -> Floats:
        return aligned_empty((slots, layers, size), np.float32)

    def token_shift(
        self, rows: Floats, mixes: Floats, pool: Floats, layer: int, which: int, plan: RecurrencePlan[HostArray]
    ) -> Floats:
        out = self._stream.empty((len(mixes), *rows.shape))
        self._stream.launch(recurrence.token_shift, len(plan.slices), rows, mixes, pool, layer, which, *plan, out)
        return out

    def wkv(
        self,
        rows: tuple[Floats, ...],
        vectors: Floats,
        heads: int,
        pool: Floats,
        layer: int,
        plan: RecurrencePlan[HostArray],
    ) -> Floats:
        stream, sequences = self._stream, len(plan.slices)
        out = stream.empty(rows[0].shape)
        if heads:
            stream.launch(recurrence.wkv_in_heads, heads * sequences, rows, vectors, heads, pool, layer, *plan, out)
        else:
            stream.launch(recurrence.wkv_4, sequences, rows, vectors, pool, layer, *plan, out)
        return out

    @property
    def _stream(self) -> Stream:
        return self._replays.stream
