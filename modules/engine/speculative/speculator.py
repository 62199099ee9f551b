"""Propose draft tokens, so that one pass over the weights can verify several.

A draft only decides which logits are computed ahead. The job then samples each token from the model's own logits, as it
does without speculation, so no draft can change the text. A draft grows while its expected saving exceeds its cost.
Rows that are still cheap then go to the drafter's runners-up, as the branches of a token tree.
"""

import logging
import time
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Final, NamedTuple

from modules.backends.contract import Backend
from modules.engine.job import Job
from modules.engine.sampling.sampler import DraftSampler, Proposal
from modules.engine.sequence import Branch, Sequence
from modules.engine.speculative.cost_model import AcceptanceRate, LatencyCurve, LatencyModel
from modules.engine.speculative.drafters import Drafter, ModelDrafter, SelfDrafter
from modules.engine.speculative.prompt_lookup import LONGEST_MATCH, Lookup, prompt_lookup
from modules.engine.speculative.vocabulary_map import VocabularyMap
from modules.errors import describe

logger = logging.getLogger(__name__)

_CONFIDENCES: Final = (0, 0.06, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 0.99, 1)  # the edges of proposals' buckets
_MATCHES: Final = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 40, LONGEST_MATCH)  # the shortest match in each bucket of lookups
_LONG_MATCH: Final = 12  # a lookup that has matched this far usually goes on
_LONG_DRAFT: Final = 12  # beyond this, only prompt lookup extends a draft
_MOST_ROWS: Final = 64  # of a pass, up to which it does
_SPEEDUP_MEMORY, _SHORT_MEMORY, _LONG_MEMORY = 30, 100, 500  # in passes


class _Guess(NamedTuple):
    """A proposed token, whether or not it was worth verifying."""

    depth: int
    token: int
    rates: tuple[AcceptanceRate, ...]
    """Those that its outcome updates."""


@dataclass
class _Draft:
    """One sequence's draft in one pass."""

    sequence: Sequence
    sampler: DraftSampler
    start: int
    probability: float = 1.0
    """The estimated probability that all of its tokens are accepted."""
    guesses: list[_Guess] = field(default_factory=list)
    """The first choice at each depth."""
    runners_up: list[tuple[float, _Guess]] = field(default_factory=list)
    """Each with the estimated probability that it is accepted."""
    lookup: Lookup | None = None
    """What prompt lookup proposes next."""

    def add(self, token: int, is_lookup: bool) -> None:
        self.sequence.draft_tokens.append(token)
        self.sampler.accept(token)
        self.lookup = self.lookup.continued() if self.lookup and is_lookup else self.search()

    def token_at(self, position: int) -> int:
        drafted = position - self.start
        return int(self.sequence.tokens[position]) if drafted < 0 else self.sequence.draft_tokens[drafted]

    def search(self) -> Lookup | None:
        return prompt_lookup(self.sequence.tokens_with_draft)


class Speculator:
    """Drafts for decode steps, from a drafter or by prompt lookup, as the cost model advises."""

    def __init__(self, backend: Backend, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock, self._now = clock, 0  # `_now` counts passes
        self._max_tokens, self._verifies_branches = backend.max_draft_tokens, backend.verifies_branches
        self._drafter: Drafter | None = None
        if backend.draft_model:
            tokenizers = backend.draft_tokenizers
            self._drafter = ModelDrafter(backend.draft_model, VocabularyMap(*tokenizers) if tokenizers else None)
        elif backend.self_draft:
            self._drafter = SelfDrafter(backend.self_draft)
        self._target_latency = LatencyModel(kept=3, lifetime=200)
        # A drafter that looks slow is not run, and so not measured again. So its measurements expire sooner.
        self._draft_latency = LatencyModel(kept=16, lifetime=48)
        self._drafter_rate = AcceptanceRate(0.85, _SHORT_MEMORY)
        middles = [(low + high) / 2 for low, high in pairwise(_CONFIDENCES)]
        self._first_choices = [AcceptanceRate(0.3 + 0.65 * middle, _LONG_MEMORY) for middle in middles]
        self._agreed = [AcceptanceRate(0.5 + 0.47 * middle, _LONG_MEMORY) for middle in middles]
        """For the first choices that prompt lookup proposes too."""
        self._runners_up = [AcceptanceRate(0.8 * middle, _LONG_MEMORY) for middle in middles]
        self._by_match = [AcceptanceRate(_match_prior(length), _LONG_MEMORY) for length in _MATCHES]
        self._speedup = 1.0
        """The recent speed, over that without speculation."""
        self._prefill_seconds = 0.0
        """What the drafter took to catch up in this pass, which says nothing of the next."""

    def sync(self, jobs: list[Job]) -> None:
        """Let the drafter follow the running jobs."""
        try:
            if self._drafter:
                self._drafter.sync([each for job in jobs if job.speculates for each in job.sequences if each.is_open])
        except Exception as error:
            self._drop_drafter(error)

    def run(self, decodes: list[tuple[Job, Sequence]], verify: Callable[[], bool], advance: Callable[[], None]) -> None:
        """Run one decode step with drafts. `verify` runs the target model, and returns whether that worked."""
        self._now, self._prefill_seconds = self._now + 1, 0.0
        began, context = self._clock(), sum(sequence.length for _, sequence in decodes)
        cost, drafts = self._target_latency.curve(self._now, context), []
        if plain := cost.measured.get(len(decodes)):  # until a plain pass is measured, there is nothing to compare with
            drafts = [
                _Draft(sequence=sequence, sampler=sampler, start=sequence.length)
                for job, sequence in decodes
                if (sampler := job.draft_sampler())
            ]
            self._extend(drafts, len(decodes), cost, context, saving=plain / len(decodes) / self._speedup)
        rows, drafted = sum(1 + len(each.draft_tokens) + len(each.branches) for _, each in decodes), self._clock()
        if not verify():
            return
        verified = self._clock()
        self._target_latency.record(self._now, context, rows, verified - drafted)
        advance()
        tokens = len(decodes) + sum(map(self._record_acceptance, drafts))
        if plain:  # a moving average in which a pass counts by its time
            spent = (verified - began - self._prefill_seconds) / plain
            change = (tokens / len(decodes) - self._speedup * spent) / max(_SPEEDUP_MEMORY, spent)
            self._speedup = max(self._speedup + change, 1)

    def _extend(self, drafts: list[_Draft], rows: int, cost: LatencyCurve, context: int, saving: float) -> None:
        """Grow all drafts a token at a time, so that the drafter batches. An accepted token saves `saving` seconds."""
        growing, draft_cost = drafts, self._draft_latency.curve(self._now, context)
        for draft in drafts:
            draft.lookup = draft.search()
        for depth in range(self._max_tokens):
            growing = [draft for draft in growing if len(draft.sequence.draft_tokens) < draft.sampler.max_tokens]
            if not growing or (depth >= _LONG_DRAFT and rows >= _MOST_ROWS):
                break
            growing.sort(key=lambda draft: -draft.probability)
            proposals = (
                self._run_drafter(growing, cost, rows, draft_cost, context, saving) if depth < _LONG_DRAFT else {}
            )
            grown = []
            for draft in growing:
                before = len(draft.sequence.draft_tokens)
                row_cost = cost.next_row(rows, runs_on=bool(draft.lookup and draft.lookup.match_length >= _LONG_MATCH))
                if self._grow(draft, proposals.get(draft.sequence, []), least_probability=row_cost / saving):
                    grown.append(draft)
                    rows += len(draft.sequence.draft_tokens) - before
            growing = grown
        for draft in drafts:
            draft.sequence.roll_back()
        if self._verifies_branches:
            self._add_branches(drafts, rows, cost, saving)

    def _add_branches(self, drafts: list[_Draft], rows: int, cost: LatencyCurve, saving: float) -> None:
        """Verify the likeliest runners-up too, for as long as one more row pays."""
        found = [(probability, guess, draft) for draft in drafts for probability, guess in draft.runners_up]
        for probability, guess, draft in sorted(found, key=lambda entry: -entry[0]):
            if probability * saving <= cost.next_row(rows):
                break
            sequence = draft.sequence
            if len(sequence.draft_tokens) + len(sequence.branches) < min(draft.sampler.max_tokens, self._max_tokens):
                sequence.branches.append(Branch(depth=guess.depth, token=guess.token))
                rows += 1

    def _grow(self, draft: _Draft, proposals: list[Proposal], least_probability: float) -> bool:
        """Add the drafter's first choice, or else the lookup's, if it is likely enough. Returns whether it was."""
        tokens, lookup = draft.sequence.draft_tokens, draft.lookup
        looked_up = draft.token_at(lookup.position) if lookup else None
        if proposals:
            token = proposals[0].token
            table = self._agreed if token == looked_up else self._first_choices
            rates: tuple[AcceptanceRate, ...] = (_rate_of(proposals[0], table), self._drafter_rate)
            if self._drafter and tokens and (joined := self._drafter.joined(tokens[-1], token)) is not None:
                tokens[-1], draft.guesses[-1] = joined, draft.guesses[-1]._replace(token=joined)
                draft.lookup = draft.search()
                return True
        elif lookup and looked_up is not None:
            token, rates = looked_up, (self._lookup_rate(lookup),)
        else:
            return False
        draft.guesses.append(_Guess(depth=len(tokens), token=token, rates=rates))
        reached, draft.probability = draft.probability, draft.probability * rates[0].at(self._now)
        if draft.probability <= least_probability:
            return False
        for other in proposals[1:]:
            guess = _Guess(depth=len(tokens), token=other.token, rates=(_rate_of(other, self._runners_up),))
            draft.runners_up.append((reached * guess.rates[0].at(self._now), guess))
        draft.add(token, is_lookup=token == looked_up)
        return True

    def _lookup_rate(self, lookup: Lookup) -> AcceptanceRate:
        return self._by_match[bisect(_MATCHES, lookup.match_length) - 1]

    def _run_drafter(
        self,
        drafts: list[_Draft],
        cost: LatencyCurve,
        rows: int,
        draft_cost: LatencyCurve,
        context: int,
        saving: float,
    ) -> dict[Sequence, list[Proposal]]:
        """Return the drafter's proposals for each draft where that is likely to pay better than prompt lookup."""
        drafter = self._drafter
        if not drafter:
            return {}
        chosen: list[_Draft] = []
        draft_rows, profit = 0, 0.0
        for draft in drafts:
            if needed := drafter.rows_needed(draft.sequence):
                row_cost = cost.next_row(rows + len(chosen))
                lookup_rate = self._lookup_rate(draft.lookup).at(self._now) if draft.lookup else 0
                from_lookup = draft.probability * lookup_rate * saving
                extra = draft.probability * self._drafter_rate.at(self._now) * saving - max(from_lookup, row_cost)
                if extra > (draft_cost(draft_rows + needed) - draft_cost(draft_rows) if chosen else 0):
                    chosen.append(draft)
                    draft_rows, profit = draft_rows + needed, profit + extra
        if profit <= draft_cost(draft_rows):
            return {}
        try:
            began, ready = self._clock(), drafter.catch_up([draft.sequence for draft in chosen])
            self._prefill_seconds += self._clock() - began
            if not (chosen := [draft for draft in chosen if draft.sequence in ready]):
                return {}
            draft_rows = sum(drafter.rows_needed(sequence) or 0 for sequence in ready)
            began, results = self._clock(), drafter.candidates(ready)
            proposals = {
                draft.sequence: draft.sampler.propose(found, draft.sequence.tokens_with_draft)
                for draft, found in zip(chosen, results, strict=True)
                if found is not None
            }
        except Exception as error:
            self._drop_drafter(error)
            return {}
        self._draft_latency.record(self._now, context, draft_rows, self._clock() - began)
        return proposals

    def _record_acceptance(self, draft: _Draft) -> int:
        """Update the acceptance rates from what the job sampled. Returns how many tokens the draft added."""
        sampled = draft.sequence.tokens[draft.start :].tolist()
        wrong = (guess.depth for guess, actual in zip(draft.guesses, sampled, strict=False) if guess.token != actual)
        deepest = next(wrong, len(sampled) - 1)
        for depth, token, rates in (*draft.guesses, *(guess for _, guess in draft.runners_up)):
            for rate in rates if depth <= deepest else ():
                rate.record(self._now, token == sampled[depth])
        return max(min(len(sampled) - 1, len(draft.guesses)), 0)

    def _drop_drafter(self, error: Exception) -> None:
        logger.warning("The draft model failed, so speculation now uses only prompt lookup: %s", describe(error))
        self._drafter = None


def _rate_of(proposal: Proposal, by_confidence: list[AcceptanceRate]) -> AcceptanceRate:
    return by_confidence[bisect(_CONFIDENCES[1:-1], proposal.confidence)]


def _match_prior(length: int) -> float:
    """Return how often a lookup is assumed to be accepted, until that is measured."""
    return length / (length + min(4, 48 / length))
