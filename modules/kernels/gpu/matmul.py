"""Products: by cuBLAS with exact weights, and by a kernel with the CPU quantiser's, laid out by rows."""

from dataclasses import dataclass
from typing import Self

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from modules.kernels.cpu.matmul import Matrix
from modules.kernels.cpu.vectors import LANES, PANEL
from modules.kernels.formats.quantised import GROUP
from modules.kernels.gpu.rows import load


@dataclass(frozen=True)
class Dense:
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
    sizes: torch.Tensor

    @classmethod
    def of(cls, matrix: Matrix, device: torch.device) -> Self:
        panels = torch.from_numpy(matrix.panels).to(device)
        scales, packed = panels[..., : 2 * PANEL].contiguous().view(torch.bfloat16).mT, panels[..., 2 * PANEL :]
        if matrix.bits == 8:
            levels = packed.unflatten(2, (-1, LANES, 2, 2)).permute(0, 3, 5, 1, 2, 4)
        else:
            nibbles = torch.stack([packed & 15, packed >> 4], -1).unflatten(2, (-1, LANES, 4)).permute(0, 3, 5, 1, 2, 4)
            levels = nibbles[..., ::2] | nibbles[..., 1::2] << 4
        levels, scales = (
            part.reshape(len(panels) * PANEL, -1)[: matrix.rows].contiguous() for part in (levels, scales)
        )
        return cls(levels, scales, torch.tensor(matrix.sizes, device=device))

    def gather(self, rows: torch.Tensor) -> torch.Tensor:
        """Of an 8-bit matrix, as tables always are."""
        weights = self.levels[rows] * self.scales[rows].float().repeat_interleave(GROUP, 1)
        return weights[:, : len(self.sizes)] * self.sizes

    def multiply(self, inputs: torch.Tensor, onto: torch.Tensor | None = None) -> torch.Tensor:
        (tokens, columns), rows = inputs.shape, len(self.levels)
        out = inputs.new_empty(tokens, rows) if onto is None else onto
        # Tokens, rows and columns of a tile. Few tokens are bound by memory, and need many programs to read it.
        tile = (1, 8, 512) if tokens == 1 else (16, 32, 128) if tokens <= 32 else (64, 64, 64)
        grid = (triton.cdiv(tokens, tile[0]), triton.cdiv(rows, tile[1]))
        weights = (self.levels, self.scales, self.sizes, rows, columns, GROUP, self.levels.dtype == torch.uint8)
        _multiply[grid](inputs.contiguous(), out, tokens, onto is not None, *weights, *tile, num_stages=2)
        return out


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    inputs: tensor, out: tensor, tokens: tensor, add: constexpr, levels: tensor, scales: tensor, sizes: tensor,
    rows: constexpr, columns: constexpr, group: constexpr, nibbles: constexpr, high: constexpr, wide: constexpr,
    deep: constexpr,
) -> None:  # fmt: skip
    groups: constexpr = (columns + group - 1) // group
    token, row = tl.program_id(0) * high + tl.arange(0, high), tl.program_id(1) * wide + tl.arange(0, wide)
    source = (row % rows).to(tl.int64)
    sums = tl.zeros([wide, deep] if high == 1 else [high, wide], tl.float32)
    for start in range(0, columns, deep):
        column = start + tl.arange(0, deep)
        values = load(inputs + (token % tokens)[:, None] * columns + column[None, :], (column < columns)[None, :])
        values *= load(sizes + column, column < columns)[None, :]
        if nibbles:
            pairs = _stretch(levels, source, groups * group // 2, start // 2, deep // 2)
            weights = tl.interleave(pairs & 15, pairs >> 4).to(tl.float32) - 8
        else:
            weights = _stretch(levels, source, groups * group, start, deep).to(tl.float32)
        steps = _stretch(scales, source, groups, start // group, deep // group).to(tl.float32)
        weights = tl.reshape(tl.reshape(weights, [wide, deep // group, group]) * steps[:, :, None], [wide, deep])
        if high == 1:
            sums += weights * values
        else:
            kind = inputs.dtype.element_ty
            sums += tl.dot(values.to(kind), tl.trans(weights.to(kind)), input_precision="ieee")
    result = tl.sum(sums, 1)[None, :] if high == 1 else sums
    cells, real = out + token[:, None] * rows + row[None, :], (token < tokens)[:, None] & (row < rows)[None, :]
    if add:
        result += load(cells, real)
    tl.store(cells, result, real)


@triton.jit
def _stretch(table: tensor, rows: tensor, width: constexpr, start: tensor, count: constexpr) -> tensor:
    at = start + tl.arange(0, count)
    return tl.load(table + rows[:, None] * width + at[None, :], (at < width)[None, :], 0.0)
