"""The XTC sampler: exclude top choices."""

import numpy as np

from modules.engine.sampling.candidates import Candidates
from modules.engine.sampling.noise import uniform
from modules.engine.sampling.step import SamplingStep


def xtc(candidates: Candidates, step: SamplingStep) -> None:
    """Sometimes drop all of the likely tokens but the least likely, unless one would end the line or the reply."""
    if uniform(step.noise_key, step.generated, np.array([-1]))[0] >= step.settings.xtc_probability:
        return
    probabilities = candidates.probabilities()
    likely = probabilities[probabilities >= step.settings.xtc_threshold]
    dropped = probabilities > likely.min(initial=1)
    tokenizer = step.tokenizer
    if not any(
        token in tokenizer.ends or tokenizer.piece(token) == b"\n" for token in candidates.ids[dropped].tolist()
    ):
        candidates.keep(~dropped)
