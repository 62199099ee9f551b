"""The op set on a GPU. Activations have the checkpoint's type, and recurrent states float32."""

from collections.abc import Sequence
from pathlib import Path
from typing import Final, cast

import torch
from gguf import GGMLQuantizationType

from modules.kernels.cpu.matmul import PanelMatrix
from modules.kernels.formats.blocks import Blocks, Part, dense
from modules.kernels.formats.int4 import INT4
from modules.kernels.formats.quantised import QuantisedFormat
from modules.kernels.gpu import attention, experts, linear_attention, recurrence, rows, sampling
from modules.kernels.gpu.attention import BLOCK, SPAN, block_shape
from modules.kernels.gpu.graphs import CudaRecorder, Graphs
from modules.kernels.gpu.matmul import Weights
from modules.kernels.gpu.matrices import GpuMatrix
from modules.kernels.ops import Batch, Forward, Matmul, Matrix, Pools
from modules.kernels.plans import HostArray

_PREFILL_CHUNK: Final = 1024


class GpuOps:
    """Implements `Ops`, which documents each method."""

    block_size, span_size = BLOCK, SPAN
    move_token = None
    saved_layout = "rows, version 3"

    def __init__(self, device: torch.device, dtype: torch.dtype, cache_type: torch.dtype | None = None) -> None:
        self.device, self._dtype, self._cache_type = device, dtype, cache_type or dtype
        self.cache_type = str(self._cache_type)
        self.graphs = Graphs(device, CudaRecorder() if device.type == "cuda" else None)

    def prefill_chunk(self, weights: int) -> int:
        return _PREFILL_CHUNK

    def run(self, forward: Forward[torch.Tensor], batch: Batch[HostArray], pools: Pools[torch.Tensor]) -> torch.Tensor:
        return self.graphs.run(forward, batch, pools)

    def array(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, torch.float32, copy=True).contiguous()

    def matrix(self, parts: Sequence[Part]) -> GpuMatrix:
        match parts:
            case [Blocks(type=GGMLQuantizationType.MXFP4) as blocks]:
                return GpuMatrix.of_mxfp4(blocks, self.device)
        return GpuMatrix(Weights(torch.cat([dense(part).to(self.device, self._dtype) for part in parts])))

    def quantise(self, parts: Sequence[Part], format: QuantisedFormat) -> GpuMatrix:
        return GpuMatrix.quantised(PanelMatrix.of(list(map(dense, parts))), format, self.device)

    def restore(self, path: Path, format: QuantisedFormat) -> GpuMatrix:
        return GpuMatrix.restore(path, self.device)

    def sparse_matrix(self, weight: Part) -> GpuMatrix:
        return self.matrix([weight])

    def self_draft(self, part: object) -> object:
        is_exact = isinstance(part, GpuMatrix) and part.weights.kind == "float"
        return self.quantise([cast(GpuMatrix, part).weights.levels.cpu()], INT4) if is_exact else part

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
        return cast(GpuMatrix, matrix).multiply(rows, onto, bias)

    def squared_relu_linear(self, rows: torch.Tensor, matrix: Matmul[torch.Tensor]) -> torch.Tensor:
        return matrix.multiply(rows.relu().square_())

    rms_norm = layer_norm = staticmethod(rows.norm)
    glu = staticmethod(rows.glu)
    sigmoid = staticmethod(torch.sigmoid)
    tanh = staticmethod(torch.tanh)
    multiply = scale = staticmethod(torch.mul)
    lerp = staticmethod(torch.lerp)
    attend = staticmethod(attention.attend)
    export_block = staticmethod(attention.export_block)
    route = staticmethod(experts.route)
    mix_experts = staticmethod(experts.mix_experts)
    short_conv = staticmethod(linear_attention.short_conv)
    delta_rule = staticmethod(linear_attention.delta_rule)
    token_shift = staticmethod(recurrence.token_shift)
    wkv = staticmethod(recurrence.wkv)
    sample = staticmethod(sampling.sample)

    def add(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return torch.add(left, right, out=torch.empty_like(left))  # the right may be float32, from the host

    def gelu(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.gelu(rows, approximate="tanh")

    def sigmoid_gate(self, rows: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        return (rows.reshape(*logits.shape, rows.shape[1] // logits.shape[1]) * logits.sigmoid()[..., None]).flatten(1)

    def softcap(self, rows: torch.Tensor, cap: float) -> torch.Tensor:
        return rows.float().div(cap).tanh_().mul_(cap)

    def join(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return torch.cat([left, right], dim=1)

    def take(self, rows: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        return rows[indices]

    def kv_pool(self, blocks: int, layers: int, kv_heads: int, head_size: int) -> torch.Tensor:
        shape = block_shape(layers, kv_heads, head_size, self._cache_type)
        return torch.empty(blocks, *shape, dtype=self._cache_type, device=self.device)

    def state_pool(self, slots: int, layers: int, size: int) -> torch.Tensor:
        return torch.empty(slots, layers, size, dtype=torch.float32, device=self.device)
