"""The Triton matmuls, for exact and quantised weights and for experts. cuBLAS takes exact ones with several tokens."""

from typing import Final, Literal, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from modules.kernels.formats.quantising import GROUP
from modules.kernels.gpu.rows import load

Levels = Literal["float", "int8", "int4", "fp4"]

_GROUP: Final = constexpr(GROUP)
_FEW_CHOICES: Final = 16  # up to which each choice of an expert reads that by itself
# A program's rows and warps, for one token. Each thread reads 16 bytes of each row at a time.
_MATVEC_TILES: Final = {"float": (2, 4), "int8": (4, 4), "int4": (4, 2), "fp4": (4, 2)}
# A program's tokens, rows and columns, and its warps and stages, for few, some and many tokens.
_MATMUL_TILES: Final = ((16, 32, 256, 4, 3), (32, 64, 128, 4, 3), (128, 128, 64, 8, 3))
_FLOAT32_TILE: Final = (16, 32, 64, 4, 2)


class Weights(NamedTuple):
    """A matrix as the kernels read it. A quantised one is padded to whole groups of columns, with a scale for each."""

    levels: torch.Tensor
    """With 4 bits, a byte's low half is of the first half of its group, and its high half of the second."""
    kind: Levels = "float"
    scales: torch.Tensor | None = None
    column_scales: torch.Tensor | None = None


class Choices(NamedTuple):
    """Which expert each row of a matmul's result is of."""

    experts: torch.Tensor
    grouped: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | tuple[()]
    """Unless they are few: the experts in order, the row of each, and where the run of its expert begins."""

    @classmethod
    def of(cls, chosen: torch.Tensor) -> "Choices":
        if chosen.numel() <= _FEW_CHOICES:
            return cls(chosen.flatten(), ())
        ordered, rows = chosen.flatten().sort()
        return cls(chosen.flatten(), (ordered, rows, torch.searchsorted(ordered, ordered)))


def multiply(
    inputs: torch.Tensor,
    weights: Weights,
    out: torch.Tensor,
    bias: torch.Tensor | None = None,
    add: bool = False,
    choices: Choices | None = None,
) -> None:
    """Write `inputs @ weights.T + bias` to `out`, or add it. With `choices`, an input may serve several rows of it."""
    (count, rows), columns = out.shape, inputs.shape[1]
    if not count:
        return
    shape = (rows, columns, weights.levels.shape[1], out.stride(0), count // len(inputs), weights.kind, add)
    if not choices.grouped if choices else count == 1:
        tile_n, warps = _MATVEC_TILES[weights.kind]
        stored, experts = (weights.levels, weights.scales, weights.column_scales), choices.experts if choices else None
        _matvec[triton.cdiv(rows, tile_n), count](
            inputs.contiguous(), *stored, bias, out, experts, *shape, tile_n, 32 * warps, num_warps=warps
        )
        return
    if weights.column_scales is not None:
        inputs = torch.mul(inputs, weights.column_scales, out=torch.empty_like(inputs))
    tokens = count * rows // len(weights.levels)  # with experts, their mean
    *tile, warps, stages = _FLOAT32_TILE if inputs.itemsize > 2 else _MATMUL_TILES[(tokens > 16) + (tokens > 96)]
    grouped = choices.grouped if choices else (None, None, None)
    operands = (inputs.contiguous(), weights.levels, weights.scales, bias, out, *grouped, count)
    grid = (count if choices else triton.cdiv(count, tile[0]), triton.cdiv(rows, tile[1]))
    _matmul[grid](*operands, *shape, *tile, num_warps=warps, num_stages=stages)


@triton.jit
def _widen(levels: tensor, kind: constexpr) -> tensor:
    """Return levels as float32. Placing an integer in a mantissa is several times faster than converting it."""
    if kind == "float":
        return levels.to(tl.float32)
    elif kind == "fp4":  # noqa: RET505  Triton compiles what follows a return
        bits = levels.to(tl.uint16)
        return ((bits & 8) << 12 | (bits & 7) << 9).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    else:
        return (levels.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - (
            12582920.0 if kind == "int4" else 12582912.0
        )


@triton.jit
def _load_inputs(inputs: tensor, column_scales: tensor, at: tensor, columns: constexpr) -> tensor:
    values = load(inputs + at, at < columns)
    if column_scales is not None:
        values *= load(column_scales + at, at < columns)
    return values


@triton.jit
def _matvec(
    inputs: tensor, levels: tensor, scales: tensor, column_scales: tensor, bias: tensor, out: tensor, experts: tensor,
    rows: constexpr, columns: constexpr, width: constexpr, stride: constexpr, uses: constexpr, kind: constexpr,
    add: constexpr, tile: constexpr, threads: constexpr,
) -> None:  # fmt: skip
    run: constexpr = 8 if kind == "float" else 16  # the levels that a thread reads at once
    packing: constexpr = 2 if kind == "int4" or kind == "fp4" else 1
    token, row = tl.program_id(1), tl.program_id(0) * tile + tl.arange(0, tile)
    expert = 0 if experts is None else tl.load(experts + token)
    source, sums = expert * rows + (row % rows).to(tl.int64), tl.zeros([tile, threads], tl.float32)
    inputs += token // uses * columns
    for start in range(0, (width + run - 1) // run, threads):
        unit, at = start + tl.arange(0, threads), tl.arange(0, run)[None, None, :]
        cell, column = unit[None, :, None] * run + at, unit[None, :, None] * (run * packing) + at
        stored = tl.load(levels + source[:, None, None] * width + cell, cell < width, 0, eviction_policy="evict_first")
        if packing == 2:
            products = _widen(stored & 15, kind) * _load_inputs(inputs, column_scales, column, columns)
            products += _widen(stored >> 4, kind) * _load_inputs(inputs, column_scales, column + run, columns)
        else:
            products = _widen(stored, kind) * _load_inputs(inputs, column_scales, column, columns)
        if scales is None:
            sums += tl.sum(products, 2)
        else:
            own = scales + source[:, None] * (width * packing // _GROUP) + (unit * run * packing // _GROUP)[None, :]
            sums += tl.sum(products, 2) * load(own, (unit < width // run)[None, :])
    result, cells = tl.sum(sums, 1), out + token * stride + row
    if bias is not None:
        result += load(bias + expert * stride + row, row < rows)
    if add:
        result += load(cells, row < rows)
    tl.store(cells, result, row < rows)


@triton.jit(do_not_specialize=["count"])
def _matmul(
    inputs: tensor, levels: tensor, scales: tensor, bias: tensor, out: tensor, experts: tensor, order: tensor,
    run_starts: tensor, count: tensor, rows: constexpr, columns: constexpr, width: constexpr, stride: constexpr,
    uses: constexpr, kind: constexpr, add: constexpr, tile_m: constexpr, tile_n: constexpr, tile_k: constexpr,
) -> None:  # fmt: skip
    """Multiply a tile of tokens by a tile of rows. With experts, a tile starts at every `tile_m` choices of one."""
    packing: constexpr = 2 if kind == "int4" or kind == "fp4" else 1
    run: constexpr = _GROUP // packing  # the stored levels of a group
    if experts is None:
        token, expert, starts_tile = tl.program_id(0) * tile_m + tl.arange(0, tile_m), 0, True
        is_used = token < count
    else:
        place, expert = tl.program_id(0) + tl.arange(0, tile_m), tl.load(experts + tl.program_id(0))
        token, is_used = tl.load(order + place, place < count, 0), tl.load(experts + place, place < count, -1) == expert
        starts_tile = (tl.program_id(0) - tl.load(run_starts + tl.program_id(0))) % tile_m == 0
    if starts_tile:
        row, at = tl.program_id(1) * tile_n + tl.arange(0, tile_n), tl.arange(0, tile_k // packing)
        source, sums = expert * rows + (row % rows).to(tl.int64), tl.zeros([tile_n, tile_m], tl.float32)
        own_inputs = inputs + (token // uses * columns)[None, :]
        dtype: constexpr = inputs.dtype.element_ty
        offsets = tl.max_contiguous(tl.multiple_of(at // run * _GROUP + at % run, 16), 16)
        for start in range(0, columns, tile_k):
            cell = start // packing + at
            stored = tl.load(levels + source[:, None] * width + cell[None, :], (cell < width)[None, :], 0)
            if scales is not None:
                group = start // _GROUP + tl.arange(0, tile_k // _GROUP)
                found = tl.load(
                    scales + source[:, None] * (width // run) + group[None, :], (group < width // run)[None, :], 0
                )
                found = tl.broadcast_to(found.to(dtype)[:, :, None], [tile_n, tile_k // _GROUP, run])
                spread = tl.reshape(found, [tile_n, tile_k // packing])
            for half in tl.static_range(packing):
                column = (offsets + start + half * run)[:, None]
                values = tl.load(own_inputs + column, is_used[None, :] & (column < columns), 0.0)
                weights = stored.to(dtype) if packing == 1 else _widen(stored >> 4 * half & 15, kind).to(dtype)
                if scales is not None:
                    weights *= spread
                sums = tl.dot(weights, values, sums, input_precision="ieee")
        cells, mask = (
            out + token.to(tl.int64)[None, :] * stride + row[:, None],
            is_used[None, :] & (row < rows)[:, None],
        )
        if bias is not None:
            sums += load(bias + expert * stride + row, row < rows)[:, None]
        if add:
            sums += load(cells, mask)
        tl.store(cells, sums, mask)
