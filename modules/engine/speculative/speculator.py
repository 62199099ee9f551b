"""Guess the next tokens, so that one pass over the weights can check several.

A guess only decides which logits are computed ahead. The job then chooses each token from the model's own logits, just
as without, so no guess can change the text. One is made while the time that it is likely to save exceeds its cost.
"""

import logging
import time
from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Final

from modules.backends.contract import MOST_GUESSES, Backend
from modules.engine.job import Job
from modules.engine.sampling.sampler import Guesser
from modules.engine.sequence import Lane
from modules.engine.speculative.cost_model import Chance, Costs, Curve
from modules.engine.speculative.drafters import LONGEST_MATCH, Drafter, Junior, RoughCopy, find_repeat
from modules.errors import describe

logger = logging.getLogger(__name__)

_LEADS: Final = (0.15, 0.35, 0.7, 1.2, 2.0, 3.5)  # of a drafter's first choice over its second
_GAIN_MEMORY, _SHORT_MEMORY, _LONG_MEMORY = 30, 100, 500  # in passes


@dataclass
class _Line:
    """A lane's guesses in one pass."""

    lane: Lane
    guesser: Guesser
    start: int
    chance: float = 1.0
    """That all of them are right."""
    bets: list[tuple[int, tuple[Chance, ...]]] = field(default_factory=list)
    """Each guess, also one that is not worth checking, and the chances that it tests."""


class Speculator:
    def __init__(self, backend: Backend, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock, self._now = clock, 0
        self._drafter: Drafter | None = None
        if backend.junior:
            self._drafter = Junior(backend.junior)
        elif backend.rough:
            self._drafter = RoughCopy(backend.rough)
        # A drafter that looks slow is not used, and so not measured: its times must not count for long.
        self._checking, self._drafting = Costs(kept=3, lifetime=200), Costs(kept=16, lifetime=48)
        self._any_draft = Chance(0.85, _SHORT_MEMORY)
        self._by_lead = [Chance(0.55 + 0.07 * index, _LONG_MEMORY) for index in range(len(_LEADS) + 1)]
        self._by_match = [Chance(length / (length + 4), _LONG_MEMORY) for length in range(LONGEST_MATCH + 1)]
        self._gain = 1.0
        """Speed lately, over that without guesses."""

    def follow(self, jobs: Sequence[Job]) -> None:
        try:
            if self._drafter:
                self._drafter.follow([lane for job in jobs if job.takes_guesses for lane in job.lanes if lane.is_open])
        except Exception as error:
            self._give_up(error)

    def run(self, pairs: Sequence[tuple[Job, Lane]], check: Callable[[], bool], advance: Callable[[], None]) -> None:
        """One pass for lanes that each lack one token's logits. `check` runs the model and says whether that worked."""
        self._now += 1
        began, context = self._clock(), sum(lane.length for _, lane in pairs)
        cost, lines = self._checking.curve(self._now, context), []
        if plain := cost.known.get(len(pairs)):
            lines = [_Line(lane, guesser, lane.length) for job, lane in pairs if (guesser := job.guesser())]
            self._guess(lines, len(pairs), cost, context, worth=plain / len(pairs) / self._gain)
        rows, guessed = sum(1 + len(lane.guesses) for _, lane in pairs), self._clock()
        if not check():
            return
        checked = self._clock()
        self._checking.record(self._now, context, rows, checked - guessed)
        advance()
        tokens = len(pairs) + sum(map(self._score, lines))
        if plain:  # a moving average in which a pass counts by its time
            spent = (checked - began) / plain
            self._gain = max(self._gain + (tokens / len(pairs) - self._gain * spent) / max(_GAIN_MEMORY, spent), 1)

    def _guess(self, lines: list[_Line], rows: int, cost: Curve, context: int, worth: float) -> None:
        """A round at a time, so that the drafter runs in batches. `worth` is the seconds that a right guess saves."""
        everyone, draft_cost = lines, self._drafting.curve(self._now, context)
        for depth in range(MOST_GUESSES):
            lines = sorted((line for line in lines if depth < line.guesser.room), key=lambda line: -line.chance)
            repeats = {line.lane: find_repeat(line.lane.guessed_tokens) for line in lines}
            drafted = self._draft(lines, repeats, cost, rows, draft_cost, context, worth)
            going_on = []
            for line in lines:
                if line.lane in drafted:
                    token, lead = drafted[line.lane]
                    chances: tuple[Chance, ...] = (self._by_lead[bisect(_LEADS, lead)], self._any_draft)
                elif repeat := repeats[line.lane]:
                    token, chances = repeat[0], (self._by_match[repeat[1]],)
                else:
                    continue
                line.bets.append((token, chances))
                line.chance *= chances[0].at(self._now)
                if line.chance * worth > cost(rows + 1) - cost(rows):
                    line.lane.guesses.append(token)
                    line.guesser.accept(token)
                    going_on.append(line)
                    rows += 1
            lines = going_on
        for line in everyone:
            line.lane.take_back()

    def _draft(
        self,
        lines: list[_Line],
        repeats: dict[Lane, tuple[int, int] | None],
        cost: Curve,
        rows: int,
        draft_cost: Curve,
        context: int,
        worth: float,
    ) -> dict[Lane, tuple[int, float]]:
        """The drafter's guess and its lead, for the lines where that is likely to pay better than a repeat."""
        chosen: list[_Line] = []
        drafter, unread, profit = self._drafter, 0, 0.0
        for line in lines if drafter else ():
            if behind := drafter and drafter.behind(line.lane):
                row_cost, repeat = cost(rows + len(chosen) + 1) - cost(rows + len(chosen)), repeats[line.lane]
                from_repeat = line.chance * self._by_match[repeat[1]].at(self._now) * worth if repeat else 0
                extra = line.chance * self._any_draft.at(self._now) * worth - max(from_repeat, row_cost)
                if extra > (draft_cost(unread + behind) - draft_cost(unread) if chosen else 0):
                    chosen.append(line)
                    unread, profit = unread + behind, profit + extra
        if not drafter or profit <= draft_cost(unread):
            return {}
        try:
            began, results = self._clock(), drafter.logits([line.lane for line in chosen])
            guesses = {
                line.lane: guess
                for line, logits in zip(chosen, results, strict=True)
                if logits is not None and (guess := line.guesser.guess(logits, line.lane.guessed_tokens))
            }
        except Exception as error:
            self._give_up(error)
            return {}
        self._drafting.record(self._now, context, unread, self._clock() - began)
        return guesses

    def _score(self, line: _Line) -> int:
        """Learn from what was written. Returns how many tokens the guesses added."""
        written = line.lane.tokens[line.start :].tolist()
        for (token, chances), truth in zip(line.bets, written, strict=False):
            for chance in chances:
                chance.record(self._now, token == truth)
            if token != truth:
                break
        return max(min(len(written) - 1, len(line.bets)), 0)

    def _give_up(self, error: Exception) -> None:
        logger.warning("The draft model failed, so only repeats are guessed from now on: %s", describe(error))
        self._drafter = None
