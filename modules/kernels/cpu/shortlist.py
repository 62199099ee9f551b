"""A draft's LM head: 4-bit weights shortlist the likely tokens, and the exact ones rescore those.

Quantising the head causes over a third of a self-draft's rejected tokens, and only its few highest logits matter.
"""

from typing import Any, Final

import numpy as np

from modules.kernels.cpu.matmul import PREFETCH_BYTES, CpuMatrix, PanelMatrix
from modules.kernels.cpu.panel import multiply_panel
from modules.kernels.cpu.steps import step
from modules.kernels.cpu.tape import Stream
from modules.kernels.cpu.vectors import PANEL, largest
from modules.kernels.formats.contract import Floats

SHORTLISTED: Final = 16  # panels


class ShortlistMatrix(CpuMatrix):
    def __init__(self, quantised: PanelMatrix, exact: PanelMatrix) -> None:
        self._quantised, self._exact, self.rows, self.columns = quantised, exact, exact.rows, exact.columns

    def multiply_into(self, stream: Stream, inputs: Floats, outputs: Floats, first: int, add: bool) -> None:
        assert not first and not add
        self._quantised.multiply_into(stream, inputs, outputs, first, add)
        exact, chosen = self._exact, stream.empty((len(inputs), min(SHORTLISTED, self.rows // PANEL)), np.int64)
        stream.launch(_choose, len(chosen) if chosen.size else 0, outputs, chosen)
        prepared = exact.format.prepare_inputs(stream, inputs, exact.column_scales)
        stream.launch(_rescore, chosen.size, exact.panels, chosen, prepared, outputs, format=exact.format)


@step()
def _choose(row: int, logits: Any, chosen: Any) -> None:
    """Find the whole panels with the highest logits, by insertion."""
    best, peaks = chosen[row], np.full(chosen.shape[1], -np.inf, np.float32)
    best[:] = np.arange(len(best))
    for panel in range(logits.shape[1] // PANEL):
        peak, at = largest(logits[row, panel * PANEL :], PANEL), len(best) - 1
        if peak > peaks[at]:
            while at and peak > peaks[at - 1]:
                peaks[at], best[at] = peaks[at - 1], best[at - 1]
                at -= 1
            peaks[at], best[at] = peak, panel


@step()
def _rescore(task: int, format: Any, panels: Any, chosen: Any, inputs: Any, logits: Any) -> None:
    (_, depth, size), stride, width = panels.shape, inputs.shape[1], logits.shape[1]
    row, place = divmod(task, chosen.shape[1])
    panel = (panels, chosen[row, place] * depth * size, PREFETCH_BYTES // panels.itemsize)
    source, target = (inputs, row * stride, stride), (logits, row * width + chosen[row, place] * PANEL, width)
    multiply_panel(format, panel, source, target, 1, depth, False)
