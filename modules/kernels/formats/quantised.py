"""Weights in 8 or 4 bits, and the integer inputs that they are multiplied by.

Each column is first divided by its size, and its input is multiplied by that. Otherwise the small columns, which tend
to have the largest inputs, would be rounded most coarsely.

A quantised panel is [group, bytes], typed int8 for 8 bits and uint8 for 4. A group holds GROUP columns: PANEL bfloat16
scales, and then the levels. Neighbouring rows lie side by side, in the bytes of a short or the nibbles of a byte:

- 8 bits: [GROUP / 2, LANES, 2 columns, 2 rows]. Its inputs have 12 bits, so that a group's sum just fits in 32.
- 4 bits: [GROUP / 4, LANES, 4 columns], each level plus 8. Its inputs have 8 bits, and a group's sums fit in 16.
"""

from typing import Any, Final

import numpy as np
from numba import prange
from numba.extending import register_jitable

from modules.kernels.cpu.compiling import VECTOR_MATH, compiled
from modules.kernels.cpu.vectors import HAS_VNNI, LANES, PANEL, largest, narrowed, widened

GROUP: Final = 32
_F: Final = np.float32
# The levels at which a group's largest weight is tried. Clipping it a little often suits the others better.
_PEAK_LEVELS_8: Final = (126.0, 126.5, 127.0, 127.5, 128.0)
_PEAK_LEVELS_4: Final = (7.0, 7.5, 8.0, 8.4, 8.8)


@register_jitable
def group_bytes(bits: int) -> int:
    return PANEL * (2 + GROUP * bits // 8)


@register_jitable
def group_words(bits: int) -> int:
    """Of one row's inputs: the levels, for 4 bits what takes the weights' 8 off again, and the step."""
    return GROUP // 2 + 1 if bits == 8 else GROUP // 4 + 2


@compiled(math=VECTOR_MATH)
def column_sizes(panels: Any) -> Any:
    flat, squares = panels.reshape(len(panels), -1), np.zeros(panels[0].size, _F)
    for index in range(len(flat)):
        for at in range(len(squares)):
            squares[at] += widened(flat[index, at]) * widened(flat[index, at])
    sizes = np.zeros(panels.shape[1], _F)
    for at in range(len(squares)):
        sizes[at // PANEL] += squares[at]
    for column in range(len(sizes)):
        sizes[column] = np.sqrt(sizes[column] / (len(panels) * PANEL))
    return sizes


@compiled(parallel=True)
def quantise(panels: Any, sizes: Any, bits: int, out: Any) -> None:
    """From panels of floats to [panel, group, bytes] of uint8."""
    for index in prange(len(panels)):
        _quantise_panel(panels[index], sizes, bits, out[index])


@compiled(math=VECTOR_MATH)
def _quantise_panel(panel: Any, sizes: Any, bits: int, out: Any) -> None:
    """It works on [column in its group, group and row], so that every loop is a long one."""
    weights, top = np.zeros((GROUP, len(out) * PANEL), _F), _F(2 ** (bits - 1))
    for column in range(len(panel)):
        first, inverse = np.uint64(column // GROUP * PANEL), _inverse(sizes[column])
        for row in range(np.uint64(PANEL)):
            weights[column % GROUP, first + row] = widened(panel[column, row]) * inverse
    inverses = _fit_scales(weights, top, _PEAK_LEVELS_8 if bits == 8 else _PEAK_LEVELS_4)
    scales, levels = np.empty(len(inverses), np.uint16), np.empty(weights.shape, np.int8)
    for at in range(len(scales)):
        scales[at] = narrowed(inverses[at], scales)
        inverses[at] = _inverse(widened(scales[at]))
    for column in range(GROUP):
        for at in range(len(scales)):
            levels[column, at] = np.int32(_level(weights[column, at] * inverses[at], top)) + (8 if bits == 4 else 0)
    pairs, words = levels.view(np.uint16), np.empty((GROUP * bits // 16, len(out) * LANES), np.uint32)
    for step in range(len(words)):
        if bits == 8:
            for at in range(words.shape[1]):
                words[step, at] = pairs[2 * step, at] | pairs[2 * step + 1, at] << 16
        else:
            for at in range(words.shape[1]):
                word = 0
                for column in range(4):
                    word |= ((pairs[4 * step + column, at] | pairs[4 * step + column, at] >> 4) & 255) << 8 * column
                words[step, at] = word
    target, scale_words = out.view(np.uint32).reshape(len(out), -1, LANES), scales.view(np.uint32)
    for group in range(len(out)):
        for step in range(len(words) + 1):
            source, first = words[step - 1] if step else scale_words, np.uint64(group * LANES)
            for lane in range(np.uint64(LANES)):
                target[group, step, lane] = source[first + lane]


@compiled(math=VECTOR_MATH)
def _fit_scales(weights: Any, top: Any, peak_levels: Any) -> Any:
    """Of the scales that are tried, the one with the least squared error."""
    count = weights.shape[1]
    scales, peaks, merits = np.zeros(count, _F), np.zeros(count, _F), np.zeros(count, _F)
    for column in range(GROUP):
        for at in range(count):
            peaks[at] = weights[column, at] if abs(weights[column, at]) > abs(peaks[at]) else peaks[at]
    for at in range(count):
        peaks[at] = -_inverse(peaks[at])  # the lowest level is further out than the highest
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
def restore_rows(panels: Any, bits: int, rows: Any) -> Any:
    """Some rows as float32, not yet times their columns' sizes, and padded to whole groups. `panels` is uint8."""
    out = np.empty((len(rows), panels.shape[1], GROUP), _F)
    for index, row in enumerate(rows):
        lane, odd = divmod(row % PANEL, 2)
        for at, group in enumerate(panels[row // PANEL]):
            scale, levels = widened(group[: 2 * PANEL].view(np.uint16)[row % PANEL]), group[2 * PANEL :]
            for column in range(GROUP):
                if bits == 8:
                    level = np.int8(levels[((column // 2 * LANES + lane) * 2 + column % 2) * 2 + odd])
                else:
                    level = np.int8(levels[(column // 4 * LANES + lane) * 4 + column % 4] >> 4 * odd & 15) - 8
                out[index, at, column] = scale * level
    return out.reshape(len(rows), -1)


@compiled(math=VECTOR_MATH)
def quantise_inputs(inputs: Any, sizes: Any, bits: int) -> Any:
    """As [row, words]. Each row and group has its own step, so a row's result does not depend on the others."""
    (rows, columns), words = inputs.shape, group_words(bits)
    groups = -(-columns // GROUP)
    out = np.empty((rows, groups * words), np.int32)
    octets, shorts, floats = out.view(np.int8), out.view(np.int16), out.view(_F)
    values, top = np.zeros(groups * GROUP, _F), _F(2047 if bits == 8 else 127)
    magnitudes = np.zeros(groups * GROUP, _F)
    for row in range(rows):
        for column in range(columns):
            values[column] = value = inputs[row, column] * sizes[column]
            magnitudes[column] = abs(value)
        for group in range(groups):
            first, at = np.uint64(group * GROUP), np.uint64(group * words)
            step = largest(magnitudes[first:], GROUP) / top
            inverse = _inverse(step)
            if bits == 8:
                for column in range(np.uint64(GROUP)):
                    shorts[row, at + at + column] = np.rint(values[first + column] * inverse)
                step /= _F(256)  # the kernel leaves each weight in the high byte of a short
            else:
                for column in range(np.uint64(GROUP)):
                    octets[row, np.uint64(4) * at + column] = np.rint(values[first + column] * inverse)
                total = np.int32(0)
                for column in range(np.uint64(GROUP)):
                    total = np.int32(total + octets[row, np.uint64(4) * at + column])
                out[row, (group + 1) * words - 2] = -8 * total if HAS_VNNI else -8 * total & 0xFFFF
            floats[row, (group + 1) * words - 1] = step
    return out


@register_jitable
def _level(value: Any, top: Any) -> Any:
    rounded = np.rint(value)
    raised = rounded if rounded > -top else -top
    return raised if raised < top - _F(1) else top - _F(1)


@register_jitable(error_model="numpy")
def _inverse(value: Any) -> Any:
    return _F(1) / value if abs(value) > _F(1e-30) else _F(0)
