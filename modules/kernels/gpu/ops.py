"""The op set on a GPU. Activations have the checkpoint's type, and recurrent states float32."""

from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import Any, Final

import torch
import triton

from modules.kernels.checksums import load_arrays, save_arrays
from modules.kernels.cpu.matmul import Matrix
from modules.kernels.gpu import attention, recurrence, rows, sampling
from modules.kernels.gpu.attention import BLOCK, SPAN
from modules.kernels.gpu.graphs import CudaRecorder, Graphs
from modules.kernels.gpu.matmul import Dense, QuantisedMatrix
from modules.kernels.ops import Extent, Rotary
from modules.kernels.plans import AttentionPlan, plan_attention

_CHUNK: Final = 1024
_NARROWEST_TABLE: Final = 256  # blocks. Each width of table needs graphs of its own


class GpuOps:
    block_size = BLOCK
    quantised_format = "rows, version 2"

    def __init__(self, device: torch.device, dtype: torch.dtype, cache_type: torch.dtype | None = None) -> None:
        self.device, self._dtype, self._cache_type = device, dtype, cache_type or dtype
        self.graphs = Graphs(device, CudaRecorder() if device.type == "cuda" else None)

    def chunk(self, weights: int) -> int:
        return _CHUNK

    def run(self, forward: Any, batch: Any, pool: Any) -> torch.Tensor:
        return self.graphs.run(forward, batch, pool)

    def array(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, torch.float32, copy=True).contiguous()

    def matrix(self, parts: Sequence[torch.Tensor], bits: int | None = None) -> Dense | QuantisedMatrix:
        if bits:
            return QuantisedMatrix.of(Matrix.of(parts).quantised(bits), self.device)
        return Dense(torch.cat([part.to(self.device, self._dtype) for part in parts]))

    def sparse_matrix(self, weight: torch.Tensor) -> Any:
        return self.matrix([weight])

    def rough(self, part: Any) -> Any:
        return self.matrix([part.weights.cpu()], 4) if isinstance(part, Dense) else part

    rough_head = rough

    def save(self, matrix: QuantisedMatrix, path: Path) -> None:
        parts = matrix.levels, matrix.scales.view(torch.int16), matrix.sizes
        save_arrays(path, [part.cpu().numpy() for part in parts])

    def restore(self, path: Path) -> QuantisedMatrix:
        levels, scales, sizes = (torch.from_numpy(part).to(self.device) for part in load_arrays(path, 3))
        return QuantisedMatrix(levels, scales.view(torch.bfloat16), sizes)

    def embed(self, matrix: Dense | QuantisedMatrix, tokens: torch.Tensor) -> torch.Tensor:
        return matrix.gather(tokens).to(self._dtype)

    def linear(self, rows: Any, matrix: Dense | QuantisedMatrix, bias: Any = None, onto: Any = None) -> torch.Tensor:
        out = matrix.multiply(rows, onto)
        return out if bias is None else out.add_(bias)

    def squared_relu_linear(self, rows: torch.Tensor, matrix: Dense | QuantisedMatrix) -> torch.Tensor:
        return matrix.multiply(rows.relu().square_())

    rms_norm = layer_norm = staticmethod(rows.norm)
    swiglu = staticmethod(rows.swiglu)
    sigmoid = staticmethod(torch.sigmoid)
    tanh = staticmethod(torch.tanh)
    attend = staticmethod(attention.attend)
    shift = staticmethod(recurrence.shift)
    recur = staticmethod(recurrence.recur)
    sample = staticmethod(sampling.sample)

    def to_host(self, array: torch.Tensor) -> Any:
        return array.float().to("cpu", copy=True).numpy()

    def block_bytes(self, layers: int, key_heads: int, head_size: int) -> int:
        return self._cache_type.itemsize * prod((layers, key_heads, 2, BLOCK, head_size))

    def pool(self, blocks: int, layers: int, key_heads: int, head_size: int) -> torch.Tensor:
        return torch.empty(blocks, layers, key_heads, 2, BLOCK, head_size, dtype=self._cache_type, device=self.device)

    def plan(self, extents: Sequence[Extent], rotary: Rotary) -> AttentionPlan:
        width = triton.next_power_of_2(max(_NARROWEST_TABLE, *(len(extent.blocks) for extent in extents)))
        return plan_attention(extents, rotary, BLOCK, SPAN, width)

    def states(self, slots: int, layers: int, size: int) -> torch.Tensor:
        return torch.empty(slots, layers, size, dtype=torch.float32, device=self.device)
