"""The samplers that reshape the distribution and drop no token."""

from typing import Final

import numpy as np

from modules.engine.sampling.candidates import Candidates
from modules.engine.sampling.row_kernels import divide
from modules.engine.sampling.step import SamplingStep

_FLOOR: Final = np.float32(-1e30)  # logits stay finite


def temperature(candidates: Candidates, step: SamplingStep) -> None:
    if not step.settings.dynamic_temperature:
        _divide(candidates, step.settings.temperature)


def dynamic_temperature(candidates: Candidates, step: SamplingStep) -> None:
    """Raise the temperature with the distribution's entropy."""
    settings = step.settings
    if len(candidates) > 1:
        uncertainty = min(candidates.entropy() / np.log(len(candidates)), 1) ** settings.dynatemp_exponent
        _divide(
            candidates, settings.dynatemp_low + (settings.dynatemp_high - settings.dynatemp_low) * float(uncertainty)
        )


def quadratic_sampling(candidates: Candidates, step: SamplingStep) -> None:
    factor, curve = step.settings.smoothing_factor, step.settings.smoothing_curve
    gap = np.maximum(candidates.logits - candidates.logits.max(), -1e9)
    candidates.logits = factor * gap * gap * ((curve - 1) / 2 * gap - (3 - curve) / 2)


def _divide(candidates: Candidates, value: float) -> None:
    # Shifting would change what a repetition penalty does later, so only a temperature that might overflow does.
    if value < 1e-3:
        candidates.row -= candidates.row.max()
    divide(candidates.row, np.float32(max(value, 1e-30)), _FLOOR)
