"""One job's bans, samplers and random numbers, in float32."""

import copy
from collections.abc import Sequence
from typing import Final, Self

import numpy as np
from numpy.typing import NDArray

from modules.backends.contract import Logits
from modules.core.settings import Settings
from modules.engine.logprobs import log_softmax
from modules.engine.sampling.candidates import Candidates
from modules.engine.sampling.device_sampling import as_draw
from modules.engine.sampling.logits_processors import LOGITS_PROCESSORS, LogitsProcessor, Step
from modules.engine.sampling.ngrams import Ngrams
from modules.engine.sampling.noise import contenders, gumbel_max, stream_key
from modules.errors import InputError, ModelError
from modules.kernels.sampling_params import Draw
from modules.weights.tokenizers.contract import Tokenizer

_TEMPERATURES: Final = ("temperature", "dynamic_temperature", "quadratic_sampling")
_UNORDERED: Final = ("no_repeat_ngram", "encoder_repetition_penalty", "adaptive_p")  # other tools' presets list these


class Sampler:
    def __init__(self, settings: Settings, tokenizer: Tokenizer, prompt: Sequence[int], choice: int = 0) -> None:
        for name in ("logit_bias", "custom_token_bans"):
            for token in getattr(settings, name):
                if token > tokenizer.ids[-1]:
                    raise InputError(f"{name}: the token id {token} is not in the model's vocabulary.")
        self.seed = settings.draw_seed()
        self._key = stream_key(self.seed, choice)
        self._settings, self._tokenizer, self._stages = settings, tokenizer, _stages(settings)
        size, counted = settings.no_repeat_ngram_size, () if settings.no_repeat_ngram_reply_only else prompt
        self._ngrams = Ngrams(size, counted) if size else None
        self._textless: NDArray[np.intp] | None = None
        self._surprise_limit = 2 * settings.mirostat_tau
        self._offered: Candidates | None = None

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._ngrams = self._ngrams and self._ngrams.copy()
        return twin

    def mask_textless(self, logits: Logits) -> None:
        logits[self._textless_among(len(logits))] = -np.inf
        if not np.isfinite(logits.max()):
            raise ModelError("The model's output is not a number. Its weights are damaged, or overflow their type.")

    def bans(self, written: int) -> set[int]:
        settings, ends = self._settings, self._tokenizer.ends
        banned = {*settings.custom_token_bans, *(self._ngrams.banned() - ends if self._ngrams else ())}
        return banned | ends if settings.ban_eos_token or written < settings.min_length else banned

    def shape(self, logits: Logits, tokens: NDArray[np.int64], written: int) -> Candidates:
        self._offered = candidates = Candidates(logits)
        if bias := self._settings.logit_bias:
            candidates.subtract(list(bias), [-amount for amount in bias.values()])
        step = self._step(tokens, written)
        for stage in self._stages:
            stage.apply(candidates, step)
        return candidates

    def choose(self, candidates: Candidates, written: int) -> int:
        if self._settings.greedy:
            return int(candidates.ids[candidates.logits.argmax()])
        return gumbel_max(candidates, self._key, written)

    def draws(self, width: int, tokens: NDArray[np.int64], written: int, guesses: Sequence[int]) -> list[Draw]:
        """For a back end to choose the next token, and the one after each guess. Empty if it cannot."""
        twin, draws = self.copy() if guesses else self, []
        for ahead in range(len(guesses) + 1):
            if ahead:
                twin.accept(guesses[ahead - 1])
                tokens = np.append(tokens, guesses[ahead - 1])
            banned = np.r_[self._textless_among(width), list(twin.bans(written + ahead))]
            if not (draw := as_draw(self._stages, self._step(tokens, written + ahead), banned)):
                return []
            draws.append(draw)
        return draws

    def guess(self, logits: Logits, tokens: NDArray[np.int64], written: int) -> tuple[int, float] | None:
        """What it would choose if a drafter's logits were the model's, and by how much that wins."""
        logits = logits[: self._tokenizer.ids[-1] + 1]
        logits[list(self.bans(written))] = -np.inf
        if not np.isfinite(logits.max()):
            return None
        candidates = self.shape(logits, tokens, written)
        greedy = self._settings.greedy
        ids, scores = (
            (candidates.ids, candidates.logits.copy()) if greedy else contenders(candidates, self._key, written)
        )
        first = scores.argmax()
        best, scores[first] = scores[first], -np.inf
        return int(ids[first]), float(best - scores.max())

    def accept(self, token: int) -> None:
        settings, offered, self._offered = self._settings, self._offered, None
        if self._ngrams:
            self._ngrams.accept(token)
        if settings.mirostat_mode and offered:
            for logprob in log_softmax(offered.logits)[offered.find([token])[0]].tolist():
                self._surprise_limit -= settings.mirostat_eta * (-logprob / np.log(2) - settings.mirostat_tau)

    def _step(self, tokens: NDArray[np.int64], written: int) -> Step:
        return Step(self._settings, self._tokenizer, tokens, written, self._key, self._surprise_limit)

    def _textless_among(self, width: int) -> NDArray[np.intp]:
        if self._textless is None:
            self._textless = np.flatnonzero(~np.isin(np.arange(width), self._tokenizer.ids))
        return self._textless


class Guesser:
    """Runs ahead of a job on a copy of its sampler. Filters are left out, because they may only see accepted tokens."""

    def __init__(self, sampler: Sampler, written: int, room: int) -> None:
        self._sampler, self._written, self.room = sampler.copy(), written, room

    def guess(self, logits: Logits, tokens: NDArray[np.int64]) -> tuple[int, float] | None:
        return self._sampler.guess(logits, tokens, self._written)

    def accept(self, token: int) -> None:
        self._sampler.accept(token)
        self._written += 1


def _stages(settings: Settings) -> list[LogitsProcessor]:
    """Those that are on, in `sampler_priority`'s order. The ones that it leaves out follow in the usual order."""
    if unknown := [name for name in settings.sampler_priority if name not in (*LOGITS_PROCESSORS, *_UNORDERED)]:
        raise InputError(
            f"sampler_priority: {unknown[0]!r} is not a sampler. Choose from: {', '.join(LOGITS_PROCESSORS)}."
        )
    names = [
        name for name in dict.fromkeys((*settings.sampler_priority, *LOGITS_PROCESSORS)) if name in LOGITS_PROCESSORS
    ]
    if settings.temperature_last:
        names.sort(key=lambda name: name in _TEMPERATURES)
    stages = (LOGITS_PROCESSORS[name] for name in names if LOGITS_PROCESSORS[name].when_greedy or not settings.greedy)
    return [stage for stage in stages if settings.is_on(stage.switch)]
