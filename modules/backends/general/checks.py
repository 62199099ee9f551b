"""The check at load that a faster way to run a model gives the same logits."""

from typing import Any, Final

import numpy as np
import torch

from modules.backends.contract import Logits

PROBE: Final = tuple(range(10, 20))
_TOLERANCES: Final = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.08}
_MARGIN: Final = 3


def tolerance(model: Any, is_rounded: bool) -> float:
    """Return the error that rounding explains. `is_rounded` says that inputs or the cache have fewer bits still.

    Models differ in how much they magnify such rounding. So that is measured, by disturbing the embeddings as much.
    """
    least = _TOLERANCES.get(model.dtype, 0)
    if not is_rounded or model.config.is_encoder_decoder:
        return max(least, _TOLERANCES[torch.bfloat16] if is_rounded else 0)
    hook = model.get_input_embeddings().register_forward_hook(
        lambda _, __, rows: rows * (1 + rows.mul(1e4).sin() / 256)
    )
    with hook:
        disturbed = probe_logits(model)
    return max(least, _MARGIN * error(disturbed, probe_logits(model)))


def probe_logits(model: Any) -> Logits:
    with torch.no_grad():
        logits: Logits = (
            model(input_ids=torch.tensor([PROBE], device=model.device), use_cache=False).logits[0].float().cpu().numpy()
        )
    return logits


def error(found: Logits, expected: Logits) -> float:
    """Return the median row's relative error. The worst may be a token that rounding has sent to another expert."""
    found, expected = (logits - logits.mean(1, keepdims=True) for logits in (found, expected))
    return float(np.median(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)))
