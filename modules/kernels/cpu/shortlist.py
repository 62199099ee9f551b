"""A head that guesses: 4-bit weights find the likely tokens, and the exact ones score those again.

Rounding the head causes over a third of a 4-bit copy's wrong guesses, and only its few highest scores matter.
"""

from typing import Any, Final

import numpy as np
from numba import prange

from modules.kernels.cpu.compiling import THREAD_POOL, compiled
from modules.kernels.cpu.matmul import PREFETCH_BYTES, Floats, Matrix
from modules.kernels.cpu.panel import multiply_panel
from modules.kernels.cpu.vectors import PANEL, largest

SHORTLISTED: Final = 16  # panels


class ShortlistMatrix:
    def __init__(self, rough: Matrix, exact: Matrix) -> None:
        self._rough, self._exact = rough, exact

    def multiply(self, inputs: Floats, onto: None = None) -> Floats:
        logits = self._rough.multiply(inputs)
        best = np.argpartition(peaks := _panel_peaks(logits), -min(SHORTLISTED, peaks.shape[1]))[:, -SHORTLISTED:]
        with THREAD_POOL:
            _score_again(self._exact.panels, np.ascontiguousarray(best), np.ascontiguousarray(inputs), logits)
        return logits


@compiled()
def _panel_peaks(logits: Any) -> Any:
    """Of the whole panels."""
    peaks = np.empty((len(logits), logits.shape[1] // PANEL), np.float32)
    for row in range(len(logits)):
        for panel in range(peaks.shape[1]):
            peaks[row, panel] = largest(logits[row, panel * PANEL :], PANEL)
    return peaks


@compiled(parallel=True)
def _score_again(panels: Any, chosen: Any, inputs: Any, logits: Any) -> None:
    depth, width, ahead = inputs.shape[1], logits.shape[1], PREFETCH_BYTES // panels.itemsize
    for item in prange(chosen.size):
        row, place = divmod(np.int64(item), chosen.shape[1])
        first = chosen[row, place] * PANEL
        source, target = (inputs, row * depth, depth), (logits, row * width + first, width)
        multiply_panel((panels, first * depth, ahead), source, target, 1, depth, False)
