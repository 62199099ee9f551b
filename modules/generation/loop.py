"""The one loop: start a request's jobs, and turn their updates into replies."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple, Self

from modules.core.messages import Prompt
from modules.core.settings import Settings
from modules.engine.job import Task, Update
from modules.errors import InputError, TokenloomError
from modules.extensions import Hooks
from modules.extensions.output import ModifiedText
from modules.filters import Filter
from modules.filters.filter import claiming
from modules.generation.reply import Reply, ReplyBuilder, ReplyReader
from modules.models.model import JobRequest, Model


class Request(NamedTuple):
    """What a generation was asked for, after its extensions had their say."""

    prompts: Sequence[Prompt]
    settings: Settings
    hooks: Hooks


class Generation:
    """An iterator of Reply. Every prompt gets a final one. Dropping it, as leaving a loop does, cancels its jobs."""

    def __init__(
        self, model: Model, request: Request, builders: list[ReplyBuilder], updates: SimpleQueue[Update]
    ) -> None:
        self.request = request
        self._model = model  # a model that nobody holds closes itself
        self._open, self._updates = dict(enumerate(builders)), updates
        self._jobs = [builder.job for builder in builders]
        self._finals: dict[int, Reply] = {}
        self._error: TokenloomError | None = None
        weakref.finalize(self, _cancel, self._jobs)
        model.submit(self._jobs)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Reply:
        while self._open:
            update = self._updates.get()
            builder = self._open.get(update.index)
            if builder and (reply := builder.take(update)):
                if reply.finish_reason:
                    del self._open[update.index]
                    self._finals[reply.index] = reply
                    self._error = self._error or builder.error
                return reply
        error, self._error = self._error, None
        raise error or StopIteration

    @property
    def prefilled_share(self) -> float | None:
        """How much of the prompts a local model has read, from 0 to 1, until a reply begins. Thread-safe."""
        shares = [share for job in self._jobs if (share := job.prefilled_share) is not None]
        return max(shares) if shares and len(shares) == len(self._jobs) else None

    def cancel(self) -> None:
        """End the replies where they are. Each still gets its final Reply. Thread-safe."""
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
        """Return the first of `results`."""
        for reply in self.results():
            return reply
        raise InputError("There is no reply: no prompt was given, or the generation was closed.")


def start_generation(
    model: Model,
    request: Request,
    filters: Sequence[Sequence[Filter]] = (),
    seeds: Sequence[int] = (),
    make_reader: Callable[[], ReplyReader] | None = None,
) -> Generation:
    """Start a request's jobs. `filters` and `seeds` have an entry for each prompt, or none at all."""
    updates: SimpleQueue[Update] = SimpleQueue()
    builders: list[ReplyBuilder] = []
    with claiming() as claim:
        for index, prompt in enumerate(request.prompts):
            own = filters[index] if filters else ()
            settings = request.settings.model_copy(update={"seed": seeds[index]}) if seeds else request.settings
            is_filtered = own or request.hooks.having("logits_processor_modifier")
            if is_filtered and not model.capabilities.filters:
                raise InputError("A remote model cannot run filters or logits_processor_modifier.")
            claimed = partial(_filters_for_jobs, own, settings.n, request.hooks, claim) if is_filtered else None
            jobs = model.make_jobs(
                JobRequest(
                    prompt=prompt, settings=settings, first_index=len(builders), filters=claimed, send=updates.put
                )
            )
            for task in jobs.tasks:
                text = ModifiedText(request.hooks, jobs.rules)
                builders.append(ReplyBuilder(task, jobs, text, settings, make_reader() if make_reader else None))
        return Generation(model, request, builders, updates)


def weave_replies(
    model: Model, prompt: str, count: int, extensions: Iterable[object], settings: Settings
) -> Generation:
    """Start several replies as one batch. Unlike with `n`, each has its own seed, which gives it again alone."""
    hooks = Hooks.of(extensions, settings)
    chosen = hooks.modify_state().without("n")
    seed, prompts = chosen.draw_seed(), [hooks.modify_input(prompt)] * count
    return start_generation(model, Request(prompts, chosen, hooks), seeds=[(seed + n) % 2**64 for n in range(count)])


def _filters_for_jobs(
    own: Sequence[Filter], count: int, hooks: Hooks, claim: Callable[[Filter], Filter], tokens: Sequence[int]
) -> list[list[Filter]]:
    """Return each job's filters. A filter has state, so each job but the first gets copies."""
    copies = [[filter.copy() for filter in own] for _ in range(count - 1)]
    return [list(map(claim, (*mine, *hooks.filters(tokens)))) for mine in (own, *copies)]


def _cancel(jobs: Iterable[Task]) -> None:
    for job in jobs:
        job.cancel()
