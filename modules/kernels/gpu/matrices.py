"""Weight matrices on a GPU: exact, quantised by the CPU's quantiser, or in MXFP4."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from modules.kernels.checksums import load_arrays, save_arrays
from modules.kernels.cpu.matmul import PanelMatrix
from modules.kernels.cpu.vectors import PANEL
from modules.kernels.formats.blocks import Blocks
from modules.kernels.formats.quantised import QuantisedFormat
from modules.kernels.formats.quantising import GROUP
from modules.kernels.gpu.matmul import Weights, multiply


@dataclass(frozen=True)
class GpuMatrix:
    weights: Weights

    @classmethod
    def quantised(cls, exact: PanelMatrix, format: QuantisedFormat, device: torch.device) -> Self:
        matrix = exact.quantised(format)
        panels = torch.from_numpy(matrix.panels).to(device)
        scales = panels[..., : 2 * PANEL].contiguous().view(torch.bfloat16).mT
        levels = format.gpu_levels(panels[..., 2 * PANEL :])
        levels, scales = (
            part.reshape(len(panels) * PANEL, -1)[: matrix.rows].contiguous() for part in (levels, scales)
        )
        return cls._of_levels(levels, scales, torch.tensor(matrix.column_scales, device=device))

    @classmethod
    def of_mxfp4(cls, part: Blocks, device: torch.device) -> Self:
        blocks = torch.from_numpy(part.data).to(device).unflatten(1, (-1, 1 + GROUP // 2))
        scales = (blocks[..., 0].to(torch.int16) << 7).view(torch.bfloat16)  # it stores only their exponents
        return cls(Weights(blocks[..., 1:].flatten(1).contiguous(), "fp4", scales.contiguous()))

    @classmethod
    def restore(cls, path: Path, device: torch.device) -> Self:
        levels, scales, column_scales = (torch.from_numpy(part).to(device) for part in load_arrays(path, 3))
        return cls._of_levels(levels, scales.view(torch.bfloat16), column_scales)

    @classmethod
    def _of_levels(cls, levels: torch.Tensor, scales: torch.Tensor, column_scales: torch.Tensor) -> Self:
        return cls(Weights(levels, "int4" if levels.dtype == torch.uint8 else "int8", scales, column_scales))

    def save(self, path: Path) -> None:
        levels, _, scales, column_scales = self.weights
        assert scales is not None and column_scales is not None
        save_arrays(path, [part.cpu().numpy() for part in (levels, scales.view(torch.int16), column_scales)])

    def gather(self, rows: torch.Tensor) -> torch.Tensor:
        """Return some rows. An embedding never has fewer than 8 bits."""
        levels, _, scales, column_scales = self.weights
        if scales is None or column_scales is None:
            return levels[rows]
        return (levels[rows] * scales[rows].float().repeat_interleave(GROUP, 1))[
            :, : len(column_scales)
        ] * column_scales

    def multiply(
        self, inputs: torch.Tensor, onto: torch.Tensor | None = None, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        levels = self.weights.levels
        if self.weights.kind == "float" and len(inputs) != 1:
            out = inputs @ levels.T if onto is None else onto.addmm_(inputs, levels.T)
            return out if bias is None else out.add_(bias)
        out = inputs.new_empty(len(inputs), len(levels)) if onto is None else onto
        multiply(inputs, self.weights, out, bias, add=onto is not None)
        return out
