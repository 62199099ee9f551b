"""The op set on a GPU. Activations have the checkpoint's type, and recurrent states float32."""

from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import Any, Final, cast

import torch

from modules.kernels.cpu.matmul import PanelMatrix
from modules.kernels.formats.blocks import Part, dense
from modules.kernels.formats.contract import Floats
from modules.kernels.formats.int4 import INT4
from modules.kernels.formats.quantised import QuantisedFormat
from modules.kernels.gpu import attention, recurrence, rows, sampling
from modules.kernels.gpu.attention import BLOCK, SPAN
from modules.kernels.gpu.graphs import CudaRecorder, Forward, Graphs
from modules.kernels.gpu.matmul import DenseMatrix, QuantisedMatrix
from modules.kernels.ops import Batch, Matmul, Matrix
from modules.kernels.plans import AttentionPlan, HostArray, RoPE, SequenceSlice, plan_attention

_PREFILL_CHUNK: Final = 1024


class GpuOps:
    """Implements `Ops`, which documents each method."""

    block_size = BLOCK
    move_token = mix_experts = None
    saved_layout = "rows, version 2"

    def __init__(self, device: torch.device, dtype: torch.dtype, cache_type: torch.dtype | None = None) -> None:
        self.device, self._dtype, self._cache_type = device, dtype, cache_type or dtype
        self.graphs = Graphs(device, CudaRecorder() if device.type == "cuda" else None)

    def prefill_chunk(self, weights: int) -> int:
        return _PREFILL_CHUNK

    def run(self, forward: Forward, batch: Batch[HostArray, Any], pool: torch.Tensor) -> torch.Tensor:
        return self.graphs.run(forward, batch, pool)

    def array(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, torch.float32, copy=True).contiguous()

    def matrix(self, parts: Sequence[Part]) -> DenseMatrix:
        return DenseMatrix(torch.cat([dense(part).to(self.device, self._dtype) for part in parts]))

    def quantise(self, parts: Sequence[Part], format: QuantisedFormat) -> QuantisedMatrix:
        return QuantisedMatrix.of(PanelMatrix.of(list(map(dense, parts))), format, self.device)

    def restore(self, path: Path, format: QuantisedFormat) -> QuantisedMatrix:
        return QuantisedMatrix.restore(path, self.device)

    def sparse_matrix(self, weight: torch.Tensor) -> DenseMatrix:
        return self.matrix([weight])

    def self_draft(self, part: object) -> object:
        return self.quantise([part.weights.cpu()], INT4) if isinstance(part, DenseMatrix) else part

    def draft_head(self, head: Matmul[torch.Tensor]) -> Matmul[torch.Tensor]:
        return cast(Matmul[torch.Tensor], self.self_draft(head))

    def embed(self, matrix: Matrix[torch.Tensor], tokens: torch.Tensor) -> torch.Tensor:
        return matrix.gather(tokens).to(self._dtype)

    def linear(
        self,
        rows: torch.Tensor,
        matrix: Matmul[torch.Tensor],
        bias: torch.Tensor | None = None,
        onto: torch.Tensor | None = None,
    ) -> torch.Tensor:
        out = matrix.multiply(rows, onto)
        return out if bias is None else out.add_(bias)

    def squared_relu_linear(self, rows: torch.Tensor, matrix: Matmul[torch.Tensor]) -> torch.Tensor:
        return matrix.multiply(rows.relu().square_())

    rms_norm = layer_norm = staticmethod(rows.norm)
    swiglu = staticmethod(rows.swiglu)
    sigmoid = staticmethod(torch.sigmoid)
    tanh = staticmethod(torch.tanh)
    add = staticmethod(torch.add)
    multiply = scale = staticmethod(torch.mul)
    lerp = staticmethod(torch.lerp)
    attend = staticmethod(attention.attend)
    token_shift = staticmethod(recurrence.token_shift)
    wkv = staticmethod(recurrence.wkv)
    sample = staticmethod(sampling.sample)

    def geglu(self, rows: torch.Tensor) -> torch.Tensor:
        gates, values = rows.chunk(2, dim=1)
        return torch.nn.functional.gelu(gates, approximate="tanh") * values

    def take(self, rows: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        return rows[indices]

    def to_host(self, array: torch.Tensor) -> Floats:
        return array.float().to("cpu", copy=True).numpy()

    def kv_block_bytes(self, layers: int, kv_heads: int, head_size: int) -> int:
        return self._cache_type.itemsize * prod((layers, kv_heads, 2, BLOCK, head_size))

    def kv_pool(self, blocks: int, layers: int, kv_heads: int, head_size: int) -> torch.Tensor:
        return torch.empty(blocks, layers, kv_heads, 2, BLOCK, head_size, dtype=self._cache_type, device=self.device)

    def plan_attention(self, slices: Sequence[SequenceSlice], rope: RoPE) -> AttentionPlan[HostArray]:
        return plan_attention(slices, rope, BLOCK, SPAN)

    def state_pool(self, slots: int, layers: int, size: int) -> torch.Tensor:
        return torch.empty(slots, layers, size, dtype=torch.float32, device=self.device)
