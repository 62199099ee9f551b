"""The samplers. A new one is a function here, a line in LOGITS_PROCESSORS, and its setting."""

from collections.abc import Callable, Mapping
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from modules.core.settings import Settings
from modules.engine.logprobs import log_softmax
from modules.engine.sampling.candidates import Candidates
from modules.engine.sampling.noise import uniform
from modules.weights.tokenizers.contract import Tokenizer

_LONGEST_REPEAT: Final = 50  # DRY's penalty is overwhelming long before
_FLOOR: Final = -1e30  # logits stay finite


class Step(NamedTuple):
    """What a sampler may look at."""

    settings: Settings
    tokenizer: Tokenizer
    tokens: NDArray[np.int64]
    written: int
    noise_key: int
    surprise_limit: float

    @property
    def recent(self) -> NDArray[np.int64]:
        return self.tokens[-self.settings.repetition_penalty_range :]

    @property
    def recent_reply(self) -> NDArray[np.int64]:
        return self.recent[max(len(self.recent) - self.written, 0) :]


def repetition_penalty(candidates: Candidates, step: Step) -> None:
    places, _ = candidates.find(step.recent)
    scores, penalty = candidates.logits[places], step.settings.repetition_penalty
    candidates.logits[places] = np.where(scores < 0, scores * penalty, scores / penalty)


def presence_penalty(candidates: Candidates, step: Step) -> None:
    candidates.subtract(np.unique(step.recent_reply), step.settings.presence_penalty)


def frequency_penalty(candidates: Candidates, step: Step) -> None:
    tokens, which = np.unique(step.recent_reply[::-1], return_inverse=True)
    counts = np.bincount(which, step.settings.penalty_decay ** np.arange(len(which)), len(tokens))
    candidates.subtract(tokens, counts * step.settings.frequency_penalty)


def dry(candidates: Candidates, step: Step) -> None:
    """Penalise each token that would extend a repeat of earlier text, more the longer that is."""
    settings, tokens = step.settings, step.recent
    breakers = [breaker.encode() for breaker in settings.dry_sequence_breakers]

    def breaks(token: int) -> bool:
        piece = step.tokenizer.piece(token)
        return any(breaker in piece for breaker in breakers)

    followers = np.arange(1, len(tokens))
    longest: dict[int, int] = {}
    for length in range(1, min(_LONGEST_REPEAT, len(tokens)) + 1):
        if not len(followers) or breaks(int(tokens[-length])):
            break
        followers = followers[followers >= length]
        followers = followers[tokens[followers - length] == tokens[-length]]
        if length >= settings.dry_allowed_length:
            longest |= dict.fromkeys(tokens[followers].tolist(), length)
    longest = {token: length for token, length in longest.items() if not breaks(token)}
    excess = np.array(list(longest.values()), np.float64) - settings.dry_allowed_length
    candidates.subtract(list(longest), np.minimum(settings.dry_multiplier * settings.dry_base**excess, 1e9))


def top_n_sigma(candidates: Candidates, step: Step) -> None:
    logits = candidates.logits
    if len(logits) > 1:
        candidates.keep(logits >= logits.max() - step.settings.top_n_sigma * logits.std(ddof=1, dtype=np.float64))


def temperature(candidates: Candidates, step: Step) -> None:
    if not step.settings.dynamic_temperature:
        _divide(candidates, step.settings.temperature)


def dynamic_temperature(candidates: Candidates, step: Step) -> None:
    """Hotter the less sure the model is."""
    settings = step.settings
    if len(candidates) > 1:
        doubt = min(_entropy(candidates) / np.log(len(candidates)), 1) ** settings.dynatemp_exponent
        _divide(candidates, settings.dynatemp_low + (settings.dynatemp_high - settings.dynatemp_low) * float(doubt))


def quadratic_sampling(candidates: Candidates, step: Step) -> None:
    factor, curve = step.settings.smoothing_factor, step.settings.smoothing_curve
    gap = np.maximum(candidates.logits - candidates.logits.max(), -1e9)
    candidates.logits = factor * gap * gap * ((curve - 1) / 2 * gap - (3 - curve) / 2)


def top_k(candidates: Candidates, step: Step) -> None:
    if (count := step.settings.top_k) < len(candidates):
        candidates.keep(candidates.logits >= np.partition(candidates.logits, -count)[-count])


def top_p(candidates: Candidates, step: Step) -> None:
    probabilities, mass = candidates.probabilities(), step.settings.top_p
    # All of those below this together hold less than is dropped, so they need no sorting.
    ranked = np.sort(probabilities[probabilities >= (1 - mass) / len(candidates) / 2])[::-1]
    last = min(int(np.searchsorted(np.cumsum(ranked, dtype=np.float64), mass)), len(ranked) - 1)
    candidates.keep(probabilities >= ranked[last])


def typical_p(candidates: Candidates, step: Step) -> None:
    oddness = np.abs(log_softmax(candidates.logits) + np.float32(_entropy(candidates)))
    order = np.argsort(oddness)
    last = np.searchsorted(np.cumsum(candidates.probabilities()[order], dtype=np.float64), step.settings.typical_p)
    candidates.keep(oddness <= oddness[order[min(int(last), len(order) - 1)]])


def epsilon_cutoff(candidates: Candidates, step: Step) -> None:
    candidates.keep(candidates.probabilities() >= step.settings.epsilon_cutoff * 1e-4)


def eta_cutoff(candidates: Candidates, step: Step) -> None:
    eta = step.settings.eta_cutoff * 1e-4
    candidates.keep(candidates.probabilities() >= min(eta, eta**0.5 * np.exp(-_entropy(candidates))))


def tfs(candidates: Candidates, step: Step) -> None:
    """Cut where the sorted probabilities stop bending."""
    probabilities = candidates.probabilities()
    ranked = np.sort(probabilities)[::-1]
    bend = np.cumsum(np.abs(np.diff(ranked, 2)), dtype=np.float64)
    if len(bend) and bend[-1]:
        candidates.keep(probabilities >= ranked[np.searchsorted(bend, step.settings.tfs * bend[-1], "right")])


def top_a(candidates: Candidates, step: Step) -> None:
    probabilities = candidates.probabilities()
    candidates.keep(probabilities >= step.settings.top_a * probabilities.max() ** 2)


def min_p(candidates: Candidates, step: Step) -> None:
    candidates.keep(candidates.logits >= candidates.logits.max() + np.float32(np.log(step.settings.min_p)))


def mirostat(candidates: Candidates, step: Step) -> None:
    candidates.keep(log_softmax(candidates.logits) >= -step.surprise_limit * np.log(2))


def xtc(candidates: Candidates, step: Step) -> None:
    """Sometimes drop all of the likely tokens but the least likely, unless one would end the line or the reply."""
    if uniform(step.noise_key, step.written, np.array([-1]))[0] >= step.settings.xtc_probability:
        return
    probabilities = candidates.probabilities()
    likely = probabilities[probabilities >= step.settings.xtc_threshold]
    dropped = probabilities > likely.min(initial=1)
    tokenizer = step.tokenizer
    if not any(
        token in tokenizer.ends or tokenizer.piece(token) == b"\n" for token in candidates.ids[dropped].tolist()
    ):
        candidates.keep(~dropped)


def _divide(candidates: Candidates, value: float) -> None:
    with np.errstate(over="ignore"):
        # Shifting would change what a repetition penalty does later, so only a temperature that might overflow does.
        logits = candidates.logits - candidates.logits.max() if value < 1e-3 else candidates.logits
        candidates.logits = logits = logits / max(value, 1e-30)
    if logits.min() < _FLOOR:
        np.maximum(logits, _FLOOR, out=logits)


def _entropy(candidates: Candidates) -> float:
    logprobs = log_softmax(candidates.logits)
    return max(-float((np.exp(logprobs) * logprobs).sum()), 0.0)


class LogitsProcessor(NamedTuple):
    apply: Callable[[Candidates, Step], None]
    switch: str
    """The setting that turns it on, by differing from its default."""
    when_greedy: bool = False


LOGITS_PROCESSORS: Final[Mapping[str, LogitsProcessor]] = {
    "repetition_penalty": LogitsProcessor(repetition_penalty, "repetition_penalty", when_greedy=True),
    "presence_penalty": LogitsProcessor(presence_penalty, "presence_penalty", when_greedy=True),
    "frequency_penalty": LogitsProcessor(frequency_penalty, "frequency_penalty", when_greedy=True),
    "dry": LogitsProcessor(dry, "dry_multiplier", when_greedy=True),
    "top_n_sigma": LogitsProcessor(top_n_sigma, "top_n_sigma"),
    "temperature": LogitsProcessor(temperature, "temperature"),
    "dynamic_temperature": LogitsProcessor(dynamic_temperature, "dynamic_temperature"),
    "quadratic_sampling": LogitsProcessor(quadratic_sampling, "smoothing_factor"),
    "top_k": LogitsProcessor(top_k, "top_k"),
    "top_p": LogitsProcessor(top_p, "top_p"),
    "typical_p": LogitsProcessor(typical_p, "typical_p"),
    "epsilon_cutoff": LogitsProcessor(epsilon_cutoff, "epsilon_cutoff"),
    "eta_cutoff": LogitsProcessor(eta_cutoff, "eta_cutoff"),
    "tfs": LogitsProcessor(tfs, "tfs"),
    "top_a": LogitsProcessor(top_a, "top_a"),
    "min_p": LogitsProcessor(min_p, "min_p"),
    "mirostat": LogitsProcessor(mirostat, "mirostat_mode"),
    "xtc": LogitsProcessor(xtc, "xtc_probability"),
}
