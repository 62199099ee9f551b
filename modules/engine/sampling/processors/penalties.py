"""The repetition, presence and frequency penalties."""

import numpy as np

from modules.engine.sampling.candidates import Candidates
from modules.engine.sampling.step import SamplingStep


def repetition_penalty(candidates: Candidates, step: SamplingStep) -> None:
    places, _ = candidates.find(step.recent)
    scores, penalty = candidates.row[places], step.settings.repetition_penalty
    candidates.row[places] = np.where(scores < 0, scores * penalty, scores / penalty)


def presence_penalty(candidates: Candidates, step: SamplingStep) -> None:
    candidates.subtract(np.unique(step.recent_reply), step.settings.presence_penalty)


def frequency_penalty(candidates: Candidates, step: SamplingStep) -> None:
    tokens, which = np.unique(step.recent_reply[::-1], return_inverse=True)
    counts = np.bincount(which, step.settings.penalty_decay ** np.arange(len(which)), len(tokens))
    candidates.subtract(tokens, counts * step.settings.frequency_penalty)
