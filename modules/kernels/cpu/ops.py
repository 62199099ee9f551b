"""The op set on a CPU. Activations are float32."""

from collections.abc import Sequence
from pathlib import Path
from typing import Final, cast

import numpy as np
import torch
from numpy.typing import NDArray

from modules.core.memory import keep_freed_memory
from modules.kernels.cpu import attention, experts, linear_attention, recurrence
from modules.kernels.cpu import rows as row_ops
from modules.kernels.cpu.arena import Arena, aligned_empty
from modules.kernels.cpu.attention import BLOCK, SPAN, block_shape
from modules.kernels.cpu.matmul import CpuMatrix, MixedMatrix, PanelMatrix, stack
from modules.kernels.cpu.replays import Replays
from modules.kernels.cpu.rows import by_rows
from modules.kernels.cpu.shortlist import ShortlistMatrix
from modules.kernels.cpu.sparse import SparseMatrix
from modules.kernels.cpu.tape import EAGER, Stream
from modules.kernels.cpu.vectors import HAS_FLOAT16, LANES, PANEL
from modules.kernels.formats.blocks import Blocks, Part, dense
from modules.kernels.formats.contract import Floats
from modules.kernels.formats.floats import FLOAT16, FLOAT32, INT8_LEVELS
from modules.kernels.formats.int4 import INT4
from modules.kernels.formats.quantised import QuantisedFormat
from modules.kernels.layer_options import AttentionOptions, DeltaRule, Glu
from modules.kernels.ops import Batch, Experts, Forward, Matmul, Matrix, Pools
from modules.kernels.plans import AttentionPlan, HostArray, RecurrencePlan, Rotations

_CHUNK_WORK: Final = 1.2e11 if LANES == 16 else 3e10  # weights times tokens: about a second on two cores
_FEW_BITS: Final = 5  # a head with no more gains nothing from a 4-bit shortlist
_KV_FORMATS: Final = {"float32": FLOAT32, "float16": FLOAT16 if HAS_FLOAT16 else FLOAT32, "int8": INT8_LEVELS}


class CpuOps:
    """Implements `Ops`, which documents each method."""

    device = torch.device("cpu")
    block_size, span_size = BLOCK, SPAN
    sample = None
    saved_layout = f"panels of {PANEL}, version 2"

    def __init__(self, cache_type: str = "float32", replays: Replays | None = None) -> None:
        self._kv_format = _KV_FORMATS[cache_type]
        self.cache_type = self._kv_format.name
        keep_freed_memory()
        self._arena, self._replays = Arena(), replays or Replays()

    def prefill_chunk(self, weights: int) -> int:
        return SPAN * min(max(round(_CHUNK_WORK / weights / SPAN), 1), 8)  # whole tiles and spans

    def run(self, forward: Forward[HostArray], batch: Batch[HostArray], pools: Pools[HostArray]) -> Floats:
        return self._replays.run(forward, batch, pools)

    def array(self, tensor: torch.Tensor) -> Floats:
        return tensor.float().numpy().copy()

    def matrix(self, parts: Sequence[Part]) -> PanelMatrix | MixedMatrix:
        return stack(parts, self._arena.empty)

    def quantise(self, parts: Sequence[Part], format: QuantisedFormat) -> PanelMatrix:
        return PanelMatrix.of(list(map(dense, parts))).quantised(format, self._arena.empty)

    def restore(self, path: Path, format: QuantisedFormat) -> PanelMatrix:
        return PanelMatrix.restore(path, format, self._arena.empty)

    def sparse_matrix(self, weight: Part) -> CpuMatrix:
        return self.matrix([weight]) if isinstance(weight, Blocks) else SparseMatrix(weight, self._arena.empty)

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

    def glu(self, rows: Floats, activation: Glu) -> Floats:
        return row_ops.glu(self._stream, rows, activation)

    def gelu(self, rows: Floats) -> Floats:
        return by_rows(self._stream, row_ops.gelu, rows)

    def sigmoid_gate(self, rows: Floats, logits: Floats) -> Floats:
        return by_rows(self._stream, row_ops.sigmoid_gate, rows, logits)

    def softcap(self, rows: Floats, cap: float) -> Floats:
        out = self._stream.empty(rows.shape)
        self._stream.launch(row_ops.softcap, row_ops.chunks(rows), rows, np.float32(cap), out)
        return out

    def scale(self, rows: Floats, factor: float) -> Floats:
        return by_rows(self._stream, row_ops.scale, rows, np.float32(factor))

    def route(self, logits: Floats, used: int, renormalises: bool, scales: Floats | None) -> tuple[HostArray, Floats]:
        return experts.route(self._stream, logits, used, renormalises, scales)

    def mix_experts(self, rows: Floats, chosen: HostArray, weights: Floats, matrices: Experts[HostArray]) -> Floats:
        return experts.mix_experts(self._stream, rows, chosen, weights, matrices)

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

    def join(self, left: Floats, right: Floats) -> Floats:
        out = self._stream.empty((len(left), left.shape[1] + right.shape[1]))
        for part, first in [(left, 0), (right, left.shape[1])]:
            row_ops.place(self._stream, part, out, first, add=False)
        return out

    def take(self, rows: Floats, indices: NDArray[np.int64]) -> Floats:
        return row_ops.take(self._stream, rows, indices)

    def kv_pool(self, blocks: int, layers: int, kv_heads: int, head_size: int) -> HostArray:
        """Allocate the blocks. The system commits their memory only when they are first written."""
        format = self._kv_format
        return aligned_empty((blocks, *block_shape(layers, kv_heads, head_size, format)), format.dtype)

    def attend(
        self,
        qkv: Floats,
        options: AttentionOptions[Floats],
        rotations: Rotations[Floats],
        pool: HostArray,
        plan: AttentionPlan[HostArray],
    ) -> Floats:
        return attention.attend(self._stream, qkv, options, rotations, self._kv_format, pool, plan)

    export_block = staticmethod(attention.export_block)

    def move_token(self, pool: HostArray, source: int, target: int, head_size: int) -> None:
        EAGER.launch(attention.move_token, pool.shape[1] * pool.shape[2], pool, source, target, head_size)

    def state_pool(self, slots: int, layers: int, size: int) -> Floats:
        return aligned_empty((slots, layers, size), np.float32)

    def short_conv(
        self, rows: Floats, weights: Floats, silu: bool, pool: Floats, layer: int, plan: RecurrencePlan[HostArray]
    ) -> Floats:
        return linear_attention.short_conv(self._stream, rows, weights, silu, pool, layer, plan)

    def delta_rule(
        self,
        qkv: Floats,
        gates: Floats,
        rule: DeltaRule[Floats],
        pool: Floats,
        layer: int,
        plan: RecurrencePlan[HostArray],
    ) -> Floats:
        return linear_attention.delta_rule(self._stream, qkv, gates, rule, pool, layer, plan)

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
