"""The kernels that quantise weights in groups, and dequantise them."""

from typing import Any, Final

import numpy as np
from numba import prange
from numba.extending import register_jitable

from modules.kernels.cpu.compiling import VECTOR_MATH, compiled
from modules.kernels.cpu.vectors import LANES, PANEL
from modules.kernels.formats.floats import BFLOAT16, narrowed, widened

GROUP: Final = 32  # columns that share a scale
_F: Final = np.float32


@compiled(math=VECTOR_MATH)
def column_rms(source: Any, panels: Any) -> Any:
    """Return the root mean square of each column of panels in the float format `source`."""
    flat, squares = panels.reshape(len(panels), -1), np.zeros(panels[0].size, _F)
    for index in range(len(flat)):
        for at in range(len(squares)):
            squares[at] += widened(source, flat[index, at]) * widened(source, flat[index, at])
    rms = np.zeros(panels.shape[1], _F)
    for at in range(len(squares)):
        rms[at // PANEL] += squares[at]
    for column in range(len(rms)):
        rms[column] = np.sqrt(rms[column] / (len(panels) * PANEL))
    return rms


@compiled(parallel=True)
def quantise_weights(source: Any, panels: Any, column_scales: Any, format: Any, out: Any) -> None:
    """Quantise panels in the float format `source` into `out`, which is [panel, group, bytes] of uint8."""
    for index in prange(len(panels)):
        _quantise_panel(source, panels[index], column_scales, format, out[index])


@compiled(math=VECTOR_MATH)
def _quantise_panel(source: Any, panel: Any, column_scales: Any, format: Any, out: Any) -> None:
    """Quantise one panel. Its arrays are [column in its group, group and row], so that loops are long and vectorise."""
    weights, top = np.zeros((GROUP, len(out) * PANEL), _F), _F(2 ** (format.bits - 1))
    for column in range(len(panel)):
        first, inverse = np.uint64(column // GROUP * PANEL), _inverse(column_scales[column])
        for row in range(np.uint64(PANEL)):
            weights[column % GROUP, first + row] = widened(source, panel[column, row]) * inverse
    inverses = _fit_scales(weights, top, format.peak_levels)
    scales, levels = np.empty(len(inverses), np.uint16), np.empty(weights.shape, np.int8)
    for at in range(len(scales)):
        scales[at] = narrowed(BFLOAT16, inverses[at])
        inverses[at] = _inverse(widened(BFLOAT16, scales[at]))
    for column in range(GROUP):
        for at in range(len(scales)):
            levels[column, at] = np.int32(_level(weights[column, at] * inverses[at], top)) + format.zero_point
    pairs, words = levels.view(np.uint16), np.empty((GROUP * format.bits // 16, len(out) * LANES), np.uint32)
    for step in range(len(words)):
        for at in range(words.shape[1]):
            words[step, at] = format.pack_word(pairs, step, at)
    target, scale_words = out.view(np.uint32).reshape(len(out), -1, LANES), scales.view(np.uint32)
    for group in range(len(out)):
        for step in range(len(words) + 1):
            packed, first = words[step - 1] if step else scale_words, np.uint64(group * LANES)
            for lane in range(np.uint64(LANES)):
                target[group, step, lane] = packed[first + lane]


@compiled(math=VECTOR_MATH)
def _fit_scales(weights: Any, top: Any, peak_levels: Any) -> Any:
    """Return each group's scale with the least squared error, of those that `peak_levels` lead to."""
    count = weights.shape[1]
    scales, peaks, merits = np.zeros(count, _F), np.zeros(count, _F), np.zeros(count, _F)
    for column in range(GROUP):
        for at in range(count):
            peaks[at] = weights[column, at] if abs(weights[column, at]) > abs(peaks[at]) else peaks[at]
    for at in range(count):
        peaks[at] = -_inverse(peaks[at])  # map the peak to the negative levels, which reach further
    for peak_level in peak_levels:
        overlaps, squares = np.zeros(count, _F), np.zeros(count, _F)
        for column in range(GROUP):
            for at in range(count):
                level = _level(weights[column, at] * peaks[at] * _F(peak_level), top)
                overlaps[at] += level * weights[column, at]
                squares[at] += level * level
        for at in range(count):
            scale = overlaps[at] * _inverse(squares[at])
            better = scale * overlaps[at] > merits[at]
            merits[at], scales[at] = (scale * overlaps[at], scale) if better else (merits[at], scales[at])
    return scales


@compiled()
def dequantise_rows(format: Any, panels: Any, rows: Any) -> Any:
    """Return some rows of uint8 panels as float32, padded to whole groups, and not yet times the column scales."""
    out = np.empty((len(rows), panels.shape[1], GROUP), _F)
    for index, row in enumerate(rows):
        lane, odd = divmod(row % PANEL, 2)
        for at, group in enumerate(panels[row // PANEL]):
            scale, packed = widened(BFLOAT16, group[: 2 * PANEL].view(np.uint16)[row % PANEL]), group[2 * PANEL :]
            for column in range(GROUP):
                out[index, at, column] = scale * format.read_level(packed, lane, odd, column)
    return out.reshape(len(rows), -1)


@register_jitable
def _level(value: Any, top: Any) -> Any:
    rounded = np.rint(value)
    raised = rounded if rounded > -top else -top
    return raised if raised < top - _F(1) else top - _F(1)


@register_jitable(error_model="numpy")
def _inverse(value: Any) -> Any:
    return _F(1) / value if abs(value) > _F(1e-30) else _F(0)
