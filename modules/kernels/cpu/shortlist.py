"""The self-draft's LM head: 4-bit weights shortlist the likely tokens, and the exact ones rescore those.

Quantising the head causes over a third of a self-draft's rejected tokens, and only its few highest logits matter.
"""

from typing import Any, Final

import numpy as np
from numba import prange

from modules.kernels.cpu.compiling import THREAD_POOL, compiled
from modules.kernels.cpu.matmul import PREFETCH_BYTES, PanelMatrix
from modules.kernels.cpu.panel import multiply_panel
from modules.kernels.cpu.vectors import PANEL, largest
from modules.kernels.formats.contract import Floats

SHORTLISTED: Final = 16  # panels


class ShortlistMatrix:
    def __init__(self, quantised: PanelMatrix, exact: PanelMatrix) -> None:
        self._quantised, self._exact = quantised, exact

    def multiply(self, inputs: Floats, onto: Floats | None = None) -> Floats:
        assert onto is None
        logits, exact = self._quantised.multiply(inputs), self._exact
        peaks = _panel_peaks(logits)
        best = np.argpartition(peaks, -min(SHORTLISTED, peaks.shape[1]))[:, -SHORTLISTED:]
        with THREAD_POOL:
            _rescore(exact.format, exact.panels, np.ascontiguousarray(best), np.ascontiguousarray(inputs), logits)
        return logits


@compiled()
def _panel_peaks(logits: Any) -> Any:
    """Return the highest logit of each whole panel."""
    peaks = np.empty((len(logits), logits.shape[1] // PANEL), np.float32)
    for row in range(len(logits)):
        for panel in range(peaks.shape[1]):
            peaks[row, panel] = largest(logits[row, panel * PANEL :], PANEL)
    return peaks


@compiled(parallel=True)
def _rescore(format: Any, panels: Any, chosen: Any, inputs: Any, logits: Any) -> None:
    depth, width, ahead = inputs.shape[1], logits.shape[1], PREFETCH_BYTES // panels.itemsize
    for item in prange(chosen.size):
        row, place = divmod(np.int64(item), chosen.shape[1])
        first = chosen[row, place] * PANEL
        source, target = (inputs, row * depth, depth), (logits, row * width + first, width)
        multiply_panel(format, (panels, first * depth, ahead), source, target, 1, depth, False)
