"""A model on this machine: its tokenizer, and the engine that runs it."""

import logging
from collections import abc
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Final, cast

from modules.core.settings import Settings
from modules.core.stopping import StopRules
from modules.engine.beam_job import BeamJob
from modules.engine.decode_state import DecodeState
from modules.engine.detokenizer import Detokenizer
from modules.engine.disk_cache import DiskSpace
from modules.engine.engine import BackendChange, Engine, Load
from modules.engine.job import Job, Task, Update
from modules.engine.logprobs import PromptScorer
from modules.engine.sampled_job import SampledJob
from modules.engine.sampling.sampler import Sampler
from modules.engine.sequence import Sequence
from modules.engine.token_healing import HealedDecodeState, HealedDetokenizer, HealingFilter, healable_tail
from modules.engine.turns import turn_boundaries
from modules.errors import InputError
from modules.filters import Filter, Vocabulary
from modules.filters.constraints import start_filters
from modules.filters.filter_state import FilterState
from modules.models.context_window import (
    Fitted,
    context_limit,
    encode_prompt,
    encode_text,
    fit_tokens,
    log_prompt,
    prompt_logger,
    require_chance_to_fit,
)
from modules.models.model import Capabilities, JobRequest, Jobs, Model
from modules.reply_formats.reply_parser import stop_rules
from modules.weights.tokenizers.contract import Tokenizer

_COUNTS_KEPT: Final = 2048
_LONGEST_COUNT_KEPT: Final = 20_000  # characters


class LocalModel(Model):
    vocabulary: Vocabulary

    def __init__(self, name: str, load: Load, ctx_size: int | None = None, disk_cache: DiskSpace | None = None) -> None:
        self.engine = Engine(load, disk_cache)
        super().__init__(name, self.engine.close)
        info = self.engine.info
        self.tokenizer, self.description, self.path = info.tokenizer, info.description, info.path
        self.decoder_start = info.decoder_start
        self.context_size = min(filter(None, (ctx_size, info.context_size)), default=None)
        self.vocabulary = Vocabulary(self.tokenizer)
        self.capabilities = Capabilities(
            filters=True,
            logprobs=True,
            exact_counts=True,
            prefix_cache=not info.decoder_start,
            speculation=info.speculates,
            disk_cache=info.has_disk_cache,
        )

    def make_jobs(self, request: JobRequest) -> Jobs:
        settings = request.settings
        fitted = self.fit(request.prompt, settings)
        if prompt_logger.isEnabledFor(logging.DEBUG):
            log_prompt(self.decode(fitted.tokens))
        rules = stop_rules(settings, self.ends_in_thinking(fitted.tokens))
        filters = request.filters(fitted.tokens) if request.filters else [[] for _ in range(settings.n)]
        fitted = fitted if request.filters else self._heal(fitted, settings)
        make = partial(self._job, fitted, settings, rules, request.send)
        tasks = [make(request.first_index + choice, choice, own) for choice, own in enumerate(filters)]
        return Jobs(tasks=tasks, rules=rules, dropped_tokens=fitted.dropped, healed=self.decode(fitted.tail))

    def submit(self, tasks: abc.Sequence[Task]) -> None:
        self.engine.submit(cast(list[Job], list(tasks)))

    def add_draft(self, name: str, attach: BackendChange) -> None:
        self.suggested_draft = None
        self.engine.change_backend(attach)
        self.draft, self.description = name, self.engine.info.description

    def encode(self, text: str) -> list[int]:
        return encode_prompt(self.tokenizer, text, Settings())

    def count_text(self, text: str) -> int:
        if len(text) > _LONGEST_COUNT_KEPT:
            return len(encode_text(self.tokenizer, text))
        return self.vocabulary.cached("token counts", partial(_counter, self.tokenizer))(text)

    def cached_tokens(self, tokens: abc.Sequence[int]) -> int:
        return self.engine.cached_tokens(tokens)

    def keep_on_disk(self, prompt: abc.Sequence[int]) -> None:
        self.engine.keep_on_disk(prompt)

    def fit(self, prompt: object, settings: Settings) -> Fitted:
        """Encode a prompt, and fit it into the context."""
        if isinstance(prompt, str) and not settings.truncation_length:
            require_chance_to_fit(self, prompt, self.context_size)
        tokens = encode_prompt(self.tokenizer, prompt, settings)
        if self.decoder_start and tokens[-1:] != (eos := list(self.tokenizer.eos)):
            tokens += eos
        limit, bos = context_limit(self, settings), list(self.tokenizer.bos)
        return fit_tokens(tokens or [self.tokenizer.blank], bos, limit, settings, len(self.decoder_start))

    def _heal(self, prompt: Fitted, settings: Settings) -> Fitted:
        is_free = not (settings.constraints or settings.forced_prefix or settings.num_beams > 1 or self.decoder_start)
        if settings.token_healing and is_free and (tail := healable_tail(self.vocabulary, prompt.tokens)):
            return prompt._replace(tokens=prompt.tokens[: -len(tail)], tail=tail)
        return prompt

    def _job(
        self,
        prompt: Fitted,
        settings: Settings,
        rules: StopRules,
        send: Callable[[Update], None],
        index: int,
        choice: int,
        filters: list[Filter],
    ) -> Job:
        tokenizer, decoder_start = self.tokenizer, self.decoder_start
        tokens, source = (list(decoder_start), tuple(prompt.tokens)) if decoder_start else (prompt.tokens, ())
        # A decoder's text follows nothing, and some tokenizers begin every text with a space.
        leading_space = bool(decoder_start) and tokenizer.piece(tokenizer.encode("a")[0]).startswith(b" ")
        filter_states = start_filters(settings, filters, self.vocabulary, leading_space)
        if settings.prompt_logprobs and decoder_start:
            raise InputError("prompt_logprobs: an encoder-decoder model does not predict its prompt.")
        scorer = PromptScorer(tokenizer, tokens, settings.logprobs or 0) if settings.prompt_logprobs else None
        sampler = Sampler(settings, tokenizer, tokens, choice)
        if tail := prompt.tail:
            filter_states.insert(0, FilterState(HealingFilter(tail), self.vocabulary, tokens=len(tail)))
            text = HealedDetokenizer(tokenizer, rules, b"".join(map(tokenizer.piece, tail)))
            settings = settings.going_on(settings.reply_so_far.removesuffix(self.decode(tail)))  # it is generated again
            state: DecodeState = HealedDecodeState(tokenizer, sampler, text, filter_states, prompt.budget)
        else:
            state = DecodeState(
                tokenizer, sampler, Detokenizer(tokenizer, rules, leading_space), filter_states, prompt.budget
            )
        kind = BeamJob if settings.num_beams > 1 else SampledJob
        return kind(
            index, Sequence(tokens, source, scorer, turn_boundaries(tokens, tokenizer.specials)), state, settings, send
        )


def _counter(tokenizer: Tokenizer) -> Callable[[str], int]:
    """Return a token counter that caches, because each turn of a chat counts the same messages again."""
    return lru_cache(maxsize=_COUNTS_KEPT)(lambda text: len(tokenizer.encode(text)))
