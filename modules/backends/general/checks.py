"""The check at load that a faster way to run a model gives the same logits."""

from typing import Final

import numpy as np
import torch

from modules.backends.contract import Logits

PROBE: Final = tuple(range(10, 20))
_TOLERANCES: Final = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.08}
_ROUNDED_TOLERANCE: Final = 0.08


def is_near(found: Logits, expected: Logits, dtype: torch.dtype, is_rounded: bool) -> bool:
    """Whether rounding explains the difference. `is_rounded` says that inputs or the cache have fewer bits still.

    The median row decides, because rounding may send a single token to another expert.
    """
    found, expected = (logits - logits.mean(1, keepdims=True) for logits in (found, expected))
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    return bool(np.median(errors) < (_ROUNDED_TOLERANCE if is_rounded else _TOLERANCES.get(dtype, 0)))
