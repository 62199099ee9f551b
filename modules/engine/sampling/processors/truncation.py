"""The samplers that drop unlikely tokens."""

import numpy as np

from modules.engine.logprobs import log_softmax
from modules.engine.sampling.candidates import Candidates
from modules.engine.sampling.step import SamplingStep


def top_n_sigma(candidates: Candidates, step: SamplingStep) -> None:
    logits = candidates.logits
    if len(logits) > 1:
        candidates.keep(logits >= logits.max() - step.settings.top_n_sigma * logits.std(ddof=1, dtype=np.float64))


def top_k(candidates: Candidates, step: SamplingStep) -> None:
    if (count := step.settings.top_k) < len(candidates):
        candidates.keep(candidates.logits >= np.partition(candidates.logits, -count)[-count])


def top_p(candidates: Candidates, step: SamplingStep) -> None:
    probabilities, mass = candidates.probabilities(), step.settings.top_p
    # The tokens below this threshold sum to less than the dropped mass, so they need no sorting.
    ranked = np.sort(probabilities[probabilities >= (1 - mass) / len(candidates) / 2])[::-1]
    last = min(int(np.searchsorted(np.cumsum(ranked, dtype=np.float64), mass)), len(ranked) - 1)
    candidates.keep(probabilities >= ranked[last])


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
    candidates.keep(candidates.logits >= candidates.logits.max() + np.float32(np.log(step.settings.min_p)))


def mirostat(candidates: Candidates, step: SamplingStep) -> None:
    candidates.keep(log_softmax(candidates.logits) >= -step.mirostat_mu * np.log(2))
