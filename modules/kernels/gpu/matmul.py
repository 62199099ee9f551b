"""Matmuls: cuBLAS for exact weights, and a Triton kernel for quantised ones, which the CPU's quantiser makes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from modules.kernels.checksums import load_arrays, save_arrays
from modules.kernels.cpu.matmul import PanelMatrix
from modules.kernels.cpu.vectors import PANEL
from modules.kernels.formats.quantised import QuantisedFormat
from modules.kernels.formats.quantising import GROUP
from modules.kernels.gpu.rows import load


@dataclass(frozen=True)
class DenseMatrix:
    weights: torch.Tensor

    def gather(self, rows: torch.Tensor) -> torch.Tensor:
        return self.weights[rows]

    def multiply(self, inputs: torch.Tensor, onto: torch.Tensor | None = None) -> torch.Tensor:
        return inputs @ self.weights.T if onto is None else onto.addmm_(inputs, self.weights.T)


@dataclass(frozen=True)
class QuantisedMatrix:
    levels: torch.Tensor
    """[row, column] as int8, or as uint8 with two columns in a byte, each level plus 8. Padded to whole groups."""
    scales: torch.Tensor
    """[row, group]"""
    column_scales: torch.Tensor

    @classmethod
    def of(cls, exact: PanelMatrix, format: QuantisedFormat, device: torch.device) -> Self:
        matrix = exact.quantised(format)
        panels = torch.from_numpy(matrix.panels).to(device)
        scales = panels[..., : 2 * PANEL].contiguous().view(torch.bfloat16).mT
        levels = format.gpu_levels(panels[..., 2 * PANEL :])
        levels, scales = (
            part.reshape(len(panels) * PANEL, -1)[: matrix.rows].contiguous() for part in (levels, scales)
        )
        return cls(levels=levels, scales=scales, column_scales=torch.tensor(matrix.column_scales, device=device))

    @classmethod
    def restore(cls, path: Path, device: torch.device) -> Self:
        levels, scales, column_scales = (torch.from_numpy(part).to(device) for part in load_arrays(path, 3))
        return cls(levels=levels, scales=scales.view(torch.bfloat16), column_scales=column_scales)

    def save(self, path: Path) -> None:
        parts = self.levels, self.scales.view(torch.int16), self.column_scales
        save_arrays(path, [part.cpu().numpy() for part in parts])

    def gather(self, rows: torch.Tensor) -> torch.Tensor:
        """Return some rows of an 8-bit matrix. An embedding never has fewer bits."""
        weights = self.levels[rows] * self.scales[rows].float().repeat_interleave(GROUP, 1)
        return weights[:, : len(self.column_scales)] * self.column_scales

    def multiply(self, inputs: torch.Tensor, onto: torch.Tensor | None = None) -> torch.Tensor:
        (tokens, columns), rows = inputs.shape, len(self.levels)
        out = inputs.new_empty(tokens, rows) if onto is None else onto
        # A tile's tokens, rows and columns. With few tokens it is memory-bound, and needs many small programs.
        tile = (1, 8, 512) if tokens == 1 else (16, 32, 128) if tokens <= 32 else (64, 64, 64)
        grid = (triton.cdiv(tokens, tile[0]), triton.cdiv(rows, tile[1]))
        weights = (self.levels, self.scales, self.column_scales, rows, columns, GROUP, self.levels.dtype == torch.uint8)
        _matmul[grid](inputs.contiguous(), out, tokens, onto is not None, *weights, *tile, num_stages=2)
        return out


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    inputs: tensor, out: tensor, tokens: tensor, add: constexpr, levels: tensor, scales: tensor,
    column_scales: tensor, rows: constexpr, columns: constexpr, group: constexpr, nibbles: constexpr,
    tile_m: constexpr, tile_n: constexpr, tile_k: constexpr,
) -> None:  # fmt: skip
    groups: constexpr = (columns + group - 1) // group
    token, row = tl.program_id(0) * tile_m + tl.arange(0, tile_m), tl.program_id(1) * tile_n + tl.arange(0, tile_n)
    source = (row % rows).to(tl.int64)
    sums = tl.zeros([tile_n, tile_k] if tile_m == 1 else [tile_m, tile_n], tl.float32)
    for start in range(0, columns, tile_k):
        column = start + tl.arange(0, tile_k)
        values = load(inputs + (token % tokens)[:, None] * columns + column[None, :], (column < columns)[None, :])
        values *= load(column_scales + column, column < columns)[None, :]
        if nibbles:
            pairs = _load_columns(levels, source, groups * group // 2, start // 2, tile_k // 2)
            weights = tl.interleave(pairs & 15, pairs >> 4).to(tl.float32) - 8
        else:
            weights = _load_columns(levels, source, groups * group, start, tile_k).to(tl.float32)
        group_scales = _load_columns(scales, source, groups, start // group, tile_k // group).to(tl.float32)
        weights = tl.reshape(
            tl.reshape(weights, [tile_n, tile_k // group, group]) * group_scales[:, :, None], [tile_n, tile_k]
        )
        if tile_m == 1:
            sums += weights * values
        else:
            kind = inputs.dtype.element_ty
            sums += tl.dot(values.to(kind), tl.trans(weights.to(kind)), input_precision="ieee")
    result = tl.sum(sums, 1)[None, :] if tile_m == 1 else sums
    cells, mask = out + token[:, None] * rows + row[None, :], (token < tokens)[:, None] & (row < rows)[None, :]
    if add:
        result += load(cells, mask)
    tl.store(cells, result, mask)


@triton.jit
def _load_columns(table: tensor, rows: tensor, width: constexpr, start: tensor, count: constexpr) -> tensor:
    at = start + tl.arange(0, count)
    return tl.load(table + rows[:, None] * width + at[None, :], (at < width)[None, :], 0.0)
