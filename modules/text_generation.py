"""`generate_reply`: the one loop behind every mode, API and back end."""

import logging
import weakref
from collections.abc import Callable, Iterable, Sequence
from queue import SimpleQueue
from typing import Any, Final, NamedTuple, Self, cast

from modules.core.messages import Prompt
from modules.core.settings import Settings
from modules.core.stopping import StopRules
from modules.engine.beam_job import BeamJob
from modules.engine.decode_state import DecodeState
from modules.engine.detokenizer import Detokenizer
from modules.engine.job import Job, Task, Update
from modules.engine.logprobs import PromptScorer
from modules.engine.sampled_job import SampledJob
from modules.engine.sampling.sampler import Sampler
from modules.engine.sequence import Lane
from modules.engine.token_healing import HealedDecodeState, HealedDetokenizer, Healing
from modules.errors import InputError, TokenloomError
from modules.extensions import Hooks
from modules.extensions.output import ModifiedText
from modules.filters import Filter
from modules.filters.constraints import start_filters
from modules.filters.filter import claiming
from modules.filters.filter_state import FilterState
from modules.generation.reply import Reply, ReplyBuilder
from modules.models.context_window import Fitted, fit_prompt, fit_remote, heal_prompt
from modules.models.local import AnyModel, Model, decode, ends_in_thinking
from modules.models.remote.model import RemoteModel

logger = logging.getLogger(__name__)

_SHOWN: Final = "The prompt:\n%s\n"


class Request(NamedTuple):
    """What a generation was asked for, after its extensions had their say."""

    prompts: Sequence[Prompt]
    settings: Settings
    hooks: Hooks


def generate_reply(
    model: AnyModel,
    prompt_or_prompts: Prompt | Sequence[Prompt],
    *,
    extensions: Iterable[object] | Hooks = (),
    filters: Sequence[Filter] | Sequence[Sequence[Filter] | None] | None = (),
    **settings: Any,
) -> "Generation":
    """Start writing, and return an iterator over the reply as it grows. Bad input raises here, before any work."""
    chosen = Settings.parse(settings)
    prompts, filter_lists = _pair_up(prompt_or_prompts, filters)
    if isinstance(extensions, Hooks):  # a chat has already run the hooks that shape its prompt
        hooks = extensions
    else:
        hooks = Hooks.of(extensions, chosen)
        chosen = hooks.modify_state()
        prompts = [hooks.modify_input(prompt) if isinstance(prompt, str) else prompt for prompt in prompts]
    return _start(model, Request(prompts, chosen, hooks), [chosen] * len(prompts), filter_lists)


def weave_replies(
    model: AnyModel, prompt: str, count: int, extensions: Iterable[object], settings: Settings
) -> "Generation":
    """Several replies in one batch. Unlike with `n`, each has its own seed, which gives it again alone."""
    hooks = Hooks.of(extensions, settings)
    chosen = hooks.modify_state()
    seed, prompts = chosen.draw_seed(), [hooks.modify_input(prompt)] * count
    seeded = [chosen.model_copy(update={"seed": (seed + step) % 2**64, "n": 1}) for step in range(count)]
    return _start(model, Request(prompts, chosen, hooks), seeded, [()] * count)


def _start(
    model: AnyModel, request: Request, settings: Sequence[Settings], filters: Sequence[Sequence[Filter]]
) -> "Generation":
    """Each prompt has its own settings and filters."""
    hooks = request.hooks
    updates: SimpleQueue[Update] = SimpleQueue()
    assemblies: list[ReplyBuilder] = []
    with claiming() as claim:
        for prompt, chosen, own in zip(request.prompts, settings, filters, strict=True):
            copies = [[filter.copy() for filter in own] for _ in range(chosen.n - 1)]
            first, healed = len(assemblies), ""
            is_filtered = own or hooks.having("logits_processor_modifier")
            jobs: list[Task]
            if isinstance(model, RemoteModel):
                if is_filtered:
                    raise InputError("A remote model cannot run filters or logits_processor_modifier.")
                sent, fitting, dropped = fit_remote(model, prompt, chosen)
                logger.debug(_SHOWN, sent)
                rules = StopRules(chosen, ends_in_thinking(model, prompt))
                jobs = [model.make_job(first + n, n, sent, fitting, rules, updates.put) for n in range(chosen.n)]
            else:
                fitted = fit_prompt(model, prompt, chosen)
                if logger.isEnabledFor(logging.DEBUG):
                    logger.debug(_SHOWN, decode(model, fitted.tokens))
                rules = StopRules(chosen, ends_in_thinking(model, fitted.tokens))
                fitted = fitted if is_filtered else heal_prompt(model, fitted, chosen)
                claimed = ([*map(claim, (*mine, *hooks.filters(fitted.tokens)))] for mine in (own, *copies))
                jobs = [
                    _local_job(model, first + n, n, fitted, chosen, rules, each, updates.put)
                    for n, each in enumerate(claimed)
                ]
                dropped, healed = fitted.dropped, decode(model, fitted.tail)
            assemblies += [ReplyBuilder(job, dropped, ModifiedText(hooks, rules), chosen, healed) for job in jobs]
        return Generation(model, request, assemblies, updates)


class Generation:
    """An iterator of Reply. Every prompt gets a final one. Dropping it, as leaving a loop does, cancels its jobs."""

    def __init__(
        self, model: AnyModel, request: Request, assemblies: list[ReplyBuilder], updates: SimpleQueue[Update]
    ) -> None:
        self.request = request
        self._model = model  # a model that nobody holds closes itself
        self._open, self._updates = dict(enumerate(assemblies)), updates
        self._jobs = [assembly.job for assembly in assemblies]
        self._finals: dict[int, Reply] = {}
        self._error: TokenloomError | None = None
        weakref.finalize(self, _cancel, self._jobs)
        model.submit(self._jobs)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Reply:
        while self._open:
            update = self._updates.get()
            assembly = self._open.get(update.index)
            if assembly and (reply := assembly.take(update)):
                if reply.finish_reason:
                    del self._open[update.index]
                    self._finals[reply.index] = reply
                    self._error = self._error or assembly.error
                return reply
        error, self._error = self._error, None
        raise error or StopIteration

    def cancel(self) -> None:
        """End the replies where they are, from any thread. Each still gets its final Reply."""
        _cancel(self._jobs)

    def prioritise(self) -> None:
        """Let these jobs go before those that no person is watching."""
        for job in self._jobs:
            job.is_urgent = True

    def close(self) -> None:
        """Cancel, and give no more replies."""
        self.cancel()
        self._open.clear()

    def results(self) -> list[Reply]:
        """Wait for the end, and return the final replies in the prompts' order."""
        for _ in self:
            pass
        return [self._finals[index] for index in sorted(self._finals)]

    def result(self) -> Reply:
        """The first of `results`."""
        for reply in self.results():
            return reply
        raise InputError("There is no reply: no prompt was given, or the generation was closed.")


def _local_job(
    model: Model,
    index: int,
    choice: int,
    prompt: Fitted,
    settings: Settings,
    rules: StopRules,
    filters: list[Filter],
    send: Callable[[Update], None],
) -> Job:
    tokenizer, decoder_start = model.tokenizer, model.decoder_start
    tokens, source = (list(decoder_start), tuple(prompt.tokens)) if decoder_start else (prompt.tokens, ())
    # A decoder's text follows nothing, and some tokenizers begin every text with a space.
    leading_space = bool(decoder_start) and tokenizer.piece(tokenizer.encode("a")[0]).startswith(b" ")
    gates = start_filters(settings, filters, model.vocabulary, leading_space)
    if settings.prompt_logprobs and decoder_start:
        raise InputError("prompt_logprobs: an encoder-decoder model does not predict its prompt.")
    scorer = PromptScorer(tokenizer, tokens, settings.logprobs or 0) if settings.prompt_logprobs else None
    sampler = Sampler(settings, tokenizer, tokens, choice)
    if tail := prompt.tail:
        gates.insert(0, FilterState(Healing(tail), model.vocabulary, tokens=len(tail)))
        text = HealedDetokenizer(tokenizer, rules, b"".join(map(tokenizer.piece, tail)))
        settings = settings.going_on(settings.reply_so_far.removesuffix(decode(model, tail)))  # it is written again
        draft: DecodeState = HealedDecodeState(tokenizer, sampler, text, gates, prompt.budget)
    else:
        draft = DecodeState(tokenizer, sampler, Detokenizer(tokenizer, rules, leading_space), gates, prompt.budget)
    return (BeamJob if settings.num_beams > 1 else SampledJob)(
        index, Lane(tokens, source, scorer), draft, settings, send
    )


def _pair_up(prompts: Any, filters: Any) -> tuple[list[Prompt], list[Sequence[Filter]]]:
    several = isinstance(prompts, list | tuple) and not any(isinstance(item, int) for item in prompts[:1])
    prompts = list(prompts) if several else [prompts]
    if filters is None or (isinstance(filters, list | tuple) and not filters):
        return prompts, [()] * len(prompts)
    lists = filters if several else [filters]
    if not isinstance(lists, list | tuple) or len(lists) != len(prompts) or not all(map(_is_filter_list, lists)):
        shape = f"one list for each of the {len(prompts)} prompts" if several else "a list"
        raise InputError(f"filters takes {shape} of modules.filters.Filter objects.")
    return prompts, [cast(Sequence[Filter], own or ()) for own in lists]


def _is_filter_list(value: object) -> bool:
    return value is None or (isinstance(value, list | tuple) and all(isinstance(item, Filter) for item in value))


def _cancel(jobs: Iterable[Task]) -> None:
    for job in jobs:
        job.cancel()
