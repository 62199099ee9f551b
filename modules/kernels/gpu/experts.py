"""A mixture of experts. Every shape follows from the number of tokens, so a pass can be a CUDA graph."""

from typing import cast

import torch

from modules.kernels.gpu.matmul import Choices, multiply
from modules.kernels.gpu.matrices import GpuMatrix
from modules.kernels.gpu.rows import glu
from modules.kernels.ops import Experts


def route(
    logits: torch.Tensor, used: int, renormalises: bool, scales: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Compute `Ops.route`."""
    best, chosen = logits.topk(used, sorted=False)
    weights = best.softmax(1, torch.float32) if renormalises else logits.softmax(1, torch.float32).gather(1, chosen)
    return chosen, weights if scales is None else weights * scales[chosen]


def mix_experts(
    rows: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor, experts: Experts[torch.Tensor]
) -> torch.Tensor:
    """Compute `Ops.mix_experts`."""
    gate, up, down = (cast(GpuMatrix, matrix).weights for matrix in experts[:3])
    choices, inner, bias = Choices.of(chosen), len(gate.levels) // experts.number, experts.gate_up_bias
    projected, outputs = rows.new_empty(chosen.numel(), 2 * inner), rows.new_empty(*chosen.shape, rows.shape[1])
    for matrix, part in [(gate, slice(inner)), (up, slice(inner, None))]:
        multiply(rows, matrix, projected[:, part], None if bias is None else bias[:, part], choices=choices)
    multiply(glu(projected, experts.activation), down, outputs.flatten(0, 1), experts.down_bias, choices=choices)
    return (outputs * weights[..., None]).sum(1).to(rows.dtype)
