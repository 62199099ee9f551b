"""One job's sampler: its bans, logits processors and random numbers."""

import copy
import math
from collections.abc import Sequence
from typing import Final, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from modules.backends.contract import Logits
from modules.core.settings import Settings
from modules.engine.logprobs import log_softmax
from modules.engine.sampling.candidates import Candidates
from modules.engine.sampling.device_sampling import as_device_params
from modules.engine.sampling.logits_processors import LOGITS_PROCESSORS, LogitsProcessor
from modules.engine.sampling.ngrams import Ngrams
from modules.engine.sampling.noise import contenders, gumbel_max, stream_key
from modules.engine.sampling.step import SamplingStep
from modules.errors import InputError, ModelError
from modules.kernels.sampling_params import DeviceSamplingParams
from modules.weights.tokenizers.contract import Tokenizer

_WIDEST_MARGIN: Final = 3.5  # a token whose score is further below the best one is not proposed
_MOST_PROPOSALS: Final = 4
_DRAFT_ERROR: Final = 1.4  # a drafter's scores predict the model's token best at about this temperature
_TEMPERATURES: Final = ("temperature", "dynamic_temperature", "quadratic_sampling")
_UNORDERED: Final = ("no_repeat_ngram", "encoder_repetition_penalty", "adaptive_p")  # other tools' presets list these


class Proposal(NamedTuple):
    """A token that the model may sample, and the drafter's confidence in it, from 0 to 1."""

    token: int
    confidence: float


class Sampler:
    def __init__(self, settings: Settings, tokenizer: Tokenizer, prompt: Sequence[int], choice: int = 0) -> None:
        for name in ("logit_bias", "custom_token_bans"):
            for token in getattr(settings, name):
                if token > tokenizer.ids[-1]:
                    raise InputError(f"{name}: the token id {token} is not in the model's vocabulary.")
        self.seed = settings.draw_seed()
        self._key = stream_key(self.seed, choice)
        self._settings, self._tokenizer, self._processors = settings, tokenizer, _processors(settings)
        size, counted = settings.no_repeat_ngram_size, () if settings.no_repeat_ngram_reply_only else prompt
        self._ngrams = Ngrams(size, counted) if size else None
        self._textless: NDArray[np.intp] | None = None
        self._mirostat_mu = 2 * settings.mirostat_tau
        self._last_candidates: Candidates | None = None

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._ngrams = self._ngrams and self._ngrams.copy()
        return twin

    def mask_textless(self, logits: Logits) -> None:
        """Ban the ids that only pad the model's output."""
        logits[self._textless_among(len(logits))] = -np.inf
        if not math.isfinite(logits.max()):
            raise ModelError("The model's output is not a number. Its weights are damaged, or overflow their type.")

    def bans(self, generated: int) -> set[int]:
        settings, ends = self._settings, self._tokenizer.ends
        banned = {*settings.custom_token_bans, *(self._ngrams.banned() - ends if self._ngrams else ())}
        return banned | ends if settings.ban_eos_token or generated < settings.min_length else banned

    def process(self, logits: Logits, tokens: NDArray[np.int64], generated: int) -> Candidates:
        """Apply the logit bias and the logits processors."""
        return self._process(Candidates(logits), tokens, generated)

    def _process(self, candidates: Candidates, tokens: NDArray[np.int64], generated: int) -> Candidates:
        self._last_candidates = candidates
        if bias := self._settings.logit_bias:
            candidates.subtract(list(bias), [-amount for amount in bias.values()])
        step = self._step(tokens, generated)
        for processor in self._processors:
            processor.apply(candidates, step)
        return candidates

    def choose(self, candidates: Candidates, generated: int) -> int:
        if self._settings.greedy:
            return candidates.likeliest()
        return gumbel_max(candidates, self._key, generated)

    def device_params(
        self, vocabulary_size: int, tokens: NDArray[np.int64], generated: int, draft_tokens: Sequence[int]
    ) -> list[DeviceSamplingParams]:
        """Return parameters for the next token and the one after each draft token, or none if a device cannot."""
        twin, rows = self.copy() if draft_tokens else self, []
        for ahead in range(len(draft_tokens) + 1):
            if ahead:
                twin.accept(draft_tokens[ahead - 1])
                tokens = np.append(tokens, draft_tokens[ahead - 1])
            banned = np.concatenate([self._textless_among(vocabulary_size), list(twin.bans(generated + ahead))])
            params = as_device_params(self._processors, self._step(tokens, generated + ahead), banned)
            if params is None:
                return []
            rows.append(params)
        return rows

    def propose(self, candidates: Candidates, tokens: NDArray[np.int64], generated: int) -> list[Proposal]:
        """Return the token that it would sample if a drafter's logits were the model's, and then the runners-up."""
        if candidates.row_ids is None:
            candidates.row = candidates.row[: self._tokenizer.ids[-1] + 1]
        if bans := self.bans(generated):
            candidates.subtract(list(bans), np.inf)
        if not math.isfinite(candidates.row.max()):
            return []
        self._process(candidates, tokens, generated)
        if self._settings.greedy:
            candidates.keep_at_least(candidates.row.max() - _WIDEST_MARGIN)
            ids, scores = candidates.ids, candidates.logits.astype(np.float64)
        else:
            ids, scores = contenders(candidates, self._key, generated, _WIDEST_MARGIN)
        gaps = scores.max() - scores
        near = np.flatnonzero(gaps <= _WIDEST_MARGIN)
        weights = np.exp(gaps[near] / -_DRAFT_ERROR)
        best = np.argsort(-weights, kind="stable")[:_MOST_PROPOSALS]
        return list(map(Proposal, ids[near[best]].tolist(), (weights[best] / weights.sum()).tolist()))

    def accept(self, token: int) -> None:
        settings, candidates, self._last_candidates = self._settings, self._last_candidates, None
        if self._ngrams:
            self._ngrams.accept(token)
        if settings.mirostat_mode and candidates:
            for logprob in log_softmax(candidates.logits)[candidates.find([token])[0]].tolist():
                self._mirostat_mu -= settings.mirostat_eta * (-logprob / np.log(2) - settings.mirostat_tau)

    def _step(self, tokens: NDArray[np.int64], generated: int) -> SamplingStep:
        return SamplingStep(
            settings=self._settings,
            tokenizer=self._tokenizer,
            tokens=tokens,
            generated=generated,
            noise_key=self._key,
            mirostat_mu=self._mirostat_mu,
        )

    def _textless_among(self, vocabulary_size: int) -> NDArray[np.intp]:
        if self._textless is None:
            ids, textless = self._tokenizer.ids, np.ones(vocabulary_size, np.bool_)
            textless[ids[: ids.searchsorted(vocabulary_size)]] = False
            self._textless = np.flatnonzero(textless)
        return self._textless


class DraftSampler:
    """Samples draft tokens with a copy of a job's sampler. It has no filters, as those see only accepted tokens."""

    def __init__(self, sampler: Sampler, generated: int, max_tokens: int) -> None:
        self._sampler, self._generated, self.max_tokens = sampler.copy(), generated, max_tokens

    def propose(self, candidates: Candidates, tokens: NDArray[np.int64]) -> list[Proposal]:
        return self._sampler.propose(candidates, tokens, self._generated)

    def accept(self, token: int) -> None:
        self._sampler.accept(token)
        self._generated += 1


def _processors(settings: Settings) -> list[LogitsProcessor]:
    """Return the processors that are on, in `sampler_priority`'s order, and then the rest in the default order."""
    if unknown := [name for name in settings.sampler_priority if name not in (*LOGITS_PROCESSORS, *_UNORDERED)]:
        raise InputError(
            f"sampler_priority: {unknown[0]!r} is not a sampler. Choose from: {', '.join(LOGITS_PROCESSORS)}."
        )
    names = [
        name for name in dict.fromkeys((*settings.sampler_priority, *LOGITS_PROCESSORS)) if name in LOGITS_PROCESSORS
    ]
    if settings.temperature_last:
        names.sort(key=lambda name: name in _TEMPERATURES)
    processors = (
        LOGITS_PROCESSORS[name] for name in names if LOGITS_PROCESSORS[name].when_greedy or not settings.greedy
    )
    return [processor for processor in processors if settings.is_on(processor.switch)]
