"""Vectorised passes over a row of logits that need no temporary array. Masked tokens are -inf."""

from typing import Any, Final

import numpy as np

from modules.kernels.cpu.compiling import VECTOR_MATH, compiled

_F: Final = np.float32
_BLOCK: Final = 512  # terms that are summed in float32


@compiled()
def divide(row: Any, divisor: Any, floor: Any) -> None:
    """Divide in place. An unmasked logit ends no lower than `floor`."""
    for place in range(len(row)):
        quotient = row[place] / divisor
        row[place] = floor if (quotient < floor) & (row[place] > _F(-np.inf)) else quotient


@compiled(math=VECTOR_MATH)
def sum_exp(row: Any, peak: Any) -> float:
    """Return the sum of exp(logit - peak), to about float32's precision."""
    total = 0.0
    for start in range(0, len(row), _BLOCK):
        block, partial = row[start : start + _BLOCK], _F(0)
        for place in range(len(block)):
            gap = block[place] - peak
            power = (gap if gap > _F(-60) else _F(-60)) * _F(1.4426950408889634)
            whole = np.floor(power + _F(0.5))
            x = (power - whole) * _F(0.6931471805599453)
            series = _F(1 / 24) + x * (_F(1 / 120) + x * (_F(1 / 720) + x * _F(1 / 5040)))
            series = _F(1) + x * (_F(1) + x * (_F(1 / 2) + x * (_F(1 / 6) + x * series)))
            partial += series * np.int32((np.int32(whole) + 127) << 23).view(np.float32)
        total += float(partial)
    return total


@compiled()
def scatter_max(target: Any, places: Any, values: Any) -> None:
    """Raise each place of the target to its value. A place of -1 is skipped."""
    for index in range(min(len(places), len(values))):
        if places[index] >= 0:
            place = np.uint32(places[index])
            target[place] = values[index] if values[index] > target[place] else target[place]
