"""Propose draft tokens, so that one pass over the weights can verify several.

A draft only decides which logits are computed ahead. The job then samples each token from the model's own logits, as it
does without speculation, so no draft can change the text. A draft grows while its expected saving exceeds its cost.
"""

import logging
import time
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final

from modules.backends.contract import MAX_DRAFT_TOKENS, Backend
from modules.engine.job import Job
from modules.engine.sampling.candidates import Candidates
from modules.engine.sampling.sampler import DraftSampler, Proposal
from modules.engine.sequence import Sequence
from modules.engine.speculative.cost_model import AcceptanceRate, LatencyCurve, LatencyModel
from modules.engine.speculative.drafters import Drafter, ModelDrafter, SelfDrafter
from modules.engine.speculative.prompt_lookup import LONGEST_MATCH, Lookup, prompt_lookup
from modules.errors import describe

logger = logging.getLogger(__name__)

_MARGINS: Final = (0.15, 0.35, 0.7, 1.2, 2.0, 3.5)  # the edges of the buckets of a proposal's margin
_SPEEDUP_MEMORY, _SHORT_MEMORY, _LONG_MEMORY = 30, 100, 500  # in passes


@dataclass
class _Draft:
    """One sequence's draft in one pass."""

    sequence: Sequence
    sampler: DraftSampler
    start: int
    probability: float = 1.0
    """The estimated probability that all of its tokens are accepted."""
    proposed: list[tuple[int, tuple[AcceptanceRate, ...]]] = field(default_factory=list)
    """Each token, also one that was not worth verifying, and the acceptance rates that its outcome updates."""


class Speculator:
    """Drafts for decode steps, from a drafter or by prompt lookup, as the cost model advises."""

    def __init__(self, backend: Backend, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock, self._now = clock, 0  # `_now` counts passes
        self._drafter: Drafter | None = None
        if backend.draft_model:
            self._drafter = ModelDrafter(backend.draft_model)
        elif backend.self_draft:
            self._drafter = SelfDrafter(backend.self_draft)
        self._target_latency = LatencyModel(kept=3, lifetime=200)
        # A drafter that looks slow is not run, and so not measured again. So its measurements expire sooner.
        self._draft_latency = LatencyModel(kept=16, lifetime=48)
        self._drafter_rate = AcceptanceRate(0.85, _SHORT_MEMORY)
        self._by_margin = [AcceptanceRate(0.55 + 0.07 * index, _LONG_MEMORY) for index in range(len(_MARGINS) + 1)]
        self._by_match = [AcceptanceRate(length / (length + 4), _LONG_MEMORY) for length in range(LONGEST_MATCH + 1)]
        self._speedup = 1.0
        """The recent speed, over that without speculation."""

    def sync(self, jobs: list[Job]) -> None:
        """Let the drafter catch up with the running jobs."""
        try:
            if self._drafter:
                self._drafter.sync([each for job in jobs if job.speculates for each in job.sequences if each.is_open])
        except Exception as error:
            self._drop_drafter(error)

    def run(self, decodes: list[tuple[Job, Sequence]], verify: Callable[[], bool], advance: Callable[[], None]) -> None:
        """Run one decode step with drafts. `verify` runs the target model, and returns whether that worked."""
        self._now += 1
        began, context = self._clock(), sum(sequence.length for _, sequence in decodes)
        cost, drafts = self._target_latency.curve(self._now, context), []
        if plain := cost.measured.get(len(decodes)):  # until a plain pass is measured, there is nothing to compare with
            drafts = [
                _Draft(sequence=sequence, sampler=sampler, start=sequence.length)
                for job, sequence in decodes
                if (sampler := job.draft_sampler())
            ]
            self._extend(drafts, len(decodes), cost, context, saving=plain / len(decodes) / self._speedup)
        rows, drafted = sum(1 + len(sequence.draft_tokens) for _, sequence in decodes), self._clock()
        if not verify():
            return
        verified = self._clock()
        self._target_latency.record(self._now, context, rows, verified - drafted)
        advance()
        tokens = len(decodes) + sum(map(self._record_acceptance, drafts))
        if plain:  # a moving average in which a pass counts by its time
            spent = (verified - began) / plain
            change = (tokens / len(decodes) - self._speedup * spent) / max(_SPEEDUP_MEMORY, spent)
            self._speedup = max(self._speedup + change, 1)

    def _extend(self, drafts: list[_Draft], rows: int, cost: LatencyCurve, context: int, saving: float) -> None:
        """Grow all drafts a token at a time, so that the drafter batches. An accepted token saves `saving` seconds."""
        growing, draft_cost = drafts, self._draft_latency.curve(self._now, context)
        for depth in range(MAX_DRAFT_TOKENS):
            growing = [draft for draft in growing if depth < draft.sampler.max_tokens]
            growing.sort(key=lambda draft: -draft.probability)
            lookups = {draft.sequence: prompt_lookup(draft.sequence.tokens_with_draft) for draft in growing}
            proposals = self._run_drafter(growing, lookups, cost, rows, draft_cost, context, saving)
            grown = []
            for draft in growing:
                if draft.sequence in proposals:
                    token, margin = proposals[draft.sequence]
                    rates: tuple[AcceptanceRate, ...] = (self._by_margin[bisect(_MARGINS, margin)], self._drafter_rate)
                elif lookup := lookups[draft.sequence]:
                    token, rates = lookup.token, (self._by_match[lookup.match_length],)
                else:
                    continue
                draft.proposed.append((token, rates))
                draft.probability *= rates[0].at(self._now)
                if draft.probability * saving > cost(rows + 1) - cost(rows):
                    draft.sequence.draft_tokens.append(token)
                    draft.sampler.accept(token)
                    grown.append(draft)
                    rows += 1
            growing = grown
        for draft in drafts:
            draft.sequence.roll_back()

    def _run_drafter(
        self,
        drafts: list[_Draft],
        lookups: dict[Sequence, Lookup | None],
        cost: LatencyCurve,
        rows: int,
        draft_cost: LatencyCurve,
        context: int,
        saving: float,
    ) -> dict[Sequence, Proposal]:
        """Return the drafter's next token for each draft where that is likely to pay better than prompt lookup."""
        drafter = self._drafter
        if not drafter:
            return {}
        chosen: list[_Draft] = []
        draft_rows, profit = 0, 0.0
        for draft in drafts:
            if needed := drafter.rows_needed(draft.sequence):
                row_cost, lookup = cost(rows + len(chosen) + 1) - cost(rows + len(chosen)), lookups[draft.sequence]
                lookup_rate = self._by_match[lookup.match_length].at(self._now) if lookup else 0
                from_lookup = draft.probability * lookup_rate * saving
                extra = draft.probability * self._drafter_rate.at(self._now) * saving - max(from_lookup, row_cost)
                if extra > (draft_cost(draft_rows + needed) - draft_cost(draft_rows) if chosen else 0):
                    chosen.append(draft)
                    draft_rows, profit = draft_rows + needed, profit + extra
        if profit <= draft_cost(draft_rows):
            return {}
        try:
            began, results = self._clock(), drafter.logits([draft.sequence for draft in chosen])
            proposals = {
                draft.sequence: proposal
                for draft, logits in zip(chosen, results, strict=True)
                if logits is not None
                and (proposal := draft.sampler.propose(Candidates(logits), draft.sequence.tokens_with_draft))
            }
        except Exception as error:
            self._drop_drafter(error)
            return {}
        self._draft_latency.record(self._now, context, draft_rows, self._clock() - began)
        return proposals

    def _record_acceptance(self, draft: _Draft) -> int:
        """Update the acceptance rates from what the job sampled. Returns how many tokens the draft added."""
        sampled = draft.sequence.tokens[draft.start :].tolist()
        for (token, rates), actual in zip(draft.proposed, sampled, strict=False):
            for rate in rates:
                rate.record(self._now, token == actual)
            if token != actual:
                break
        return max(min(len(sampled) - 1, len(draft.proposed)), 0)

    def _drop_drafter(self, error: Exception) -> None:
        logger.warning("The draft model failed, so speculation now uses only prompt lookup: %s", describe(error))
        self._drafter = None
