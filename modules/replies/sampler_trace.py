"""What each sampler does to the candidates for one token. The job's own samplers run, and are watched."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from modules.backends.contract import Logits
from modules.core.messages import Prompt
from modules.core.settings import Settings, controls
from modules.engine.decode_state import DecodeState
from modules.engine.detokenizer import Detokenizer
from modules.engine.logprobs import log_softmax
from modules.engine.sampling.candidates import Candidates
from modules.engine.sampling.logits_processors import LogitsProcessor
from modules.engine.sampling.sampler import Sampler
from modules.engine.sampling.step import SamplingStep
from modules.errors import InputError, UnavailableError
from modules.filters import Filter
from modules.filters.constraints import start_filters
from modules.models.context_window import context_limit, encode_prompt, fit_tokens
from modules.models.model import Model
from modules.reply_formats.reply_parser import stop_rules
from modules.text_generation import generate_reply

_LIKELIEST_BEFORE, _LIKELIEST_AFTER = 12, 6
_MASKS: Final = "Constraints and bans"


class Cut(NamedTuple):
    """After one sampler: how many tokens are left, and how much of the model's own probability they hold."""

    sampler: str
    left: int
    mass: float


class Candidate(NamedTuple):
    token: int
    before: float
    after: float
    removed_by: str | None


@dataclass(frozen=True)
class Trace:
    tokens: list[int]
    """What comes before the token."""
    cuts: list[Cut]
    candidates: list[Candidate]
    """The likeliest before and after the samplers, in the model's order."""


def trace_samplers(model: Model, prompt: Prompt, settings: Settings, generated: Sequence[int] = ()) -> Trace:
    """Trace the samplers for the token after the prompt and the `generated` ones. XTC is shown as if it triggers."""
    settings = settings.model_copy(update={"xtc_probability": float(settings.xtc_probability > 0)})
    vocabulary = model.require_vocabulary()
    logits, tokens = _next_logits(model, prompt, settings, generated)
    sampler = _WatchedSampler(settings, vocabulary.tokenizer, tokens[: len(tokens) - len(generated)].tolist())
    filters = start_filters(settings, [], vocabulary, leading_space=False)
    detokenizer = Detokenizer(vocabulary.tokenizer, stop_rules(settings))
    state = DecodeState(vocabulary.tokenizer, sampler, detokenizer, filters, len(generated) + 1)
    for token in generated:
        state.accept(token)
    sampler.mask_textless(logits)
    before, everything = np.exp(log_softmax(logits)), np.flatnonzero(logits > -np.inf)
    left = None if state.is_complete else state.candidates(logits, tokens)
    if left is None:
        raise InputError("The reply ends here.")
    survivors = [("The model", everything), *sampler.survivors]
    if len(survivors[1][1]) == len(everything):
        del survivors[1]
    if settings.greedy:
        left.keep(left.ids == sampler.choose(left, len(generated)))
        survivors.append(("Greedy", left.ids))
    after = np.zeros_like(before)
    after[left.ids] = left.probabilities()
    shown = {*_likeliest(before, _LIKELIEST_BEFORE), *_likeliest(after, _LIKELIEST_AFTER)}
    candidates = [
        Candidate(
            token=token, before=float(before[token]), after=float(after[token]), removed_by=_remover(token, survivors)
        )
        for token in sorted(shown, key=lambda token: -before[token])
    ]
    cuts = [Cut(sampler=name, left=len(ids), mass=float(before[ids].sum())) for name, ids in survivors]
    return Trace(tokens=tokens.tolist(), cuts=cuts, candidates=candidates)


class _WatchedSampler(Sampler):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.survivors: list[tuple[str, NDArray[np.int64]]] = []
        self._processors = [processor._replace(apply=partial(self._watch, processor)) for processor in self._processors]

    def process(self, logits: Logits, tokens: NDArray[np.int64], generated: int) -> Candidates:
        self.survivors = [(_MASKS, np.flatnonzero(logits > -np.inf))]
        return super().process(logits, tokens, generated)

    def _watch(self, processor: LogitsProcessor, candidates: Candidates, step: SamplingStep) -> None:
        processor.apply(candidates, step)
        self.survivors.append((controls()[processor.switch].label, candidates.ids))


class _LogitsCapture(Filter):
    """Forces some tokens as the reply, and keeps the logits that follow them."""

    seen: tuple[Logits, NDArray[np.int64]] | None = None

    def __init__(self, generated: Sequence[int]) -> None:
        self._left = list(generated)

    def forced(self) -> Sequence[int]:
        return self._left

    def accept(self, token: int) -> None:
        del self._left[:1]

    def apply(self, logits: Logits, tokens: NDArray[np.int64]) -> None:
        self.seen = logits.copy(), tokens.copy()


def _next_logits(
    model: Model, prompt: Prompt, settings: Settings, generated: Sequence[int]
) -> tuple[Logits, NDArray[np.int64]]:
    capture = _LogitsCapture(generated)
    tokenizer = model.require_vocabulary().tokenizer
    tokens = encode_prompt(tokenizer, prompt, settings)
    tokens = fit_tokens(tokens, list(tokenizer.bos), context_limit(model, settings), settings).tokens
    reply = generate_reply(
        model, tokens or "", filters=[capture], max_new_tokens=len(generated) + 1, temperature=0
    ).result()
    if capture.seen is None:
        raise UnavailableError(
            "The model was unloaded." if reply.finish_reason == "cancelled" else "The reply ends here."
        )
    return capture.seen


def _likeliest(probabilities: Logits, count: int) -> list[int]:
    return [token for token in np.argsort(-probabilities)[:count].tolist() if probabilities[token] > 0]


def _remover(token: int, survivors: list[tuple[str, NDArray[np.int64]]]) -> str | None:
    return next((name for name, ids in survivors if token not in ids), None)
