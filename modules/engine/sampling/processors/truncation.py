"""The samplers that drop unlikely tokens."""

from typing import Final

import numpy as np

from modules.engine.logprobs import log_softmax, top_bound
from modules.engine.sampling.candidates import Candidates
from modules.engine.sampling.row_kernels import sum_exp
from modules.engine.sampling.step import SamplingStep

_USUAL_CUTS: Final = (1e-3, 2e-5)  # probabilities above which top-p's tokens mostly lie


def top_n_sigma(candidates: Candidates, step: SamplingStep) -> None:
    logits = candidates.logits
    if len(logits) > 1:
        candidates.keep(logits >= logits.max() - step.settings.top_n_sigma * logits.std(ddof=1, dtype=np.float64))


def top_k(candidates: Candidates, step: SamplingStep) -> None:
    if (count := step.settings.top_k) < len(candidates.row):
        candidates.keep_at_least(top_bound(candidates.row, count))
        if count < len(candidates):
            candidates.keep_at_least(np.partition(candidates.logits, -count)[-count])


def top_p(candidates: Candidates, step: SamplingStep) -> None:
    """Keep the likeliest tokens that hold `top_p` of the probability. Only a shortlist is sorted."""
    row, mass = candidates.row, step.settings.top_p
    peak = row.max()
    total = np.float32(sum_exp(row, peak))
    # The tokens below the last cut sum to less than the dropped mass.
    for cut in (*_USUAL_CUTS, (1 - mass) / len(row) / 2):
        places = candidates.places_at_least(peak + min(np.log(cut * float(total)), 0))
        probabilities = np.exp(row[places] - peak) / total
        ranked = np.sort(probabilities)[::-1]
        last = int(ranked.cumsum(dtype=np.float64).searchsorted(mass))
        if last < len(ranked):
            break
    candidates.keep_places(places[probabilities >= ranked[min(last, len(ranked) - 1)]])


def typical_p(candidates: Candidates, step: SamplingStep) -> None:
    deviation = np.abs(log_softmax(candidates.logits) + np.float32(candidates.entropy()))
    order = np.argsort(deviation)
    last = np.searchsorted(np.cumsum(candidates.probabilities()[order], dtype=np.float64), step.settings.typical_p)
    candidates.keep(deviation <= deviation[order[min(int(last), len(order) - 1)]])


def epsilon_cutoff(candidates: Candidates, step: SamplingStep) -> None:
    candidates.keep(candidates.probabilities() >= step.settings.epsilon_cutoff * 1e-4)


def eta_cutoff(candidates: Candidates, step: SamplingStep) -> None:
    eta = step.settings.eta_cutoff * 1e-4
    candidates.keep(candidates.probabilities() >= min(eta, eta**0.5 * np.exp(-candidates.entropy())))


def tfs(candidates: Candidates, step: SamplingStep) -> None:
    """Tail-free sampling: cut by the second derivative of the sorted probabilities."""
    probabilities = candidates.probabilities()
    ranked = np.sort(probabilities)[::-1]
    curvature = np.cumsum(np.abs(np.diff(ranked, 2)), dtype=np.float64)
    if len(curvature) and curvature[-1]:
        candidates.keep(probabilities >= ranked[np.searchsorted(curvature, step.settings.tfs * curvature[-1], "right")])


def top_a(candidates: Candidates, step: SamplingStep) -> None:
    probabilities = candidates.probabilities()
    candidates.keep(probabilities >= step.settings.top_a * probabilities.max() ** 2)


def min_p(candidates: Candidates, step: SamplingStep) -> None:
    candidates.keep_at_least(candidates.row.max() + np.float32(np.log(step.settings.min_p)))


def mirostat(candidates: Candidates, step: SamplingStep) -> None:
    candidates.keep(log_softmax(candidates.logits) >= -step.mirostat_mu * np.log(2))
