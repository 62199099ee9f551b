"""One step of the engine: choose the jobs, feed the model, and let each job take its logits."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Final, NamedTuple

from modules.backends.contract import MOST_GUESSES, Backend, Feed
from modules.engine.job import Job
from modules.engine.prefix_cache import PrefixCache
from modules.engine.sequence import Lane
from modules.engine.speculative.speculator import Speculator

RUNNING_JOBS: Final = 32
_WORTH_WAITING: Final = 16  # tokens of a prompt that an earlier job is about to read


class _Turn(NamedTuple):
    job: Job
    lane: Lane
    tokens: int


class Scheduler:
    def __init__(self, backend: Backend, prefixes: PrefixCache) -> None:
        self._backend, self._prefixes = backend, prefixes
        self._speculator = Speculator(backend) if backend.speculates else None

    def step(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            with self._on_behalf_of(job):
                job.prepare()
        running = self._admit(_in_fair_order([job for job in jobs if not job.finished]))
        if self._speculator:
            self._speculator.follow(running)
        turns = self._plan(running)
        for batch in [turns] if self._backend.batches and turns else [[turn] for turn in turns]:
            self._run(batch)

    def _admit(self, jobs: list[Job]) -> list[Job]:
        """Run the first jobs that fit. One that loses its place is preempted, and its prefill is done again later."""
        running: list[Job] = []
        room, spare = self._backend.budget, MOST_GUESSES if self._speculator else 0
        for job in jobs[:RUNNING_JOBS]:
            need = sum(self._backend.cache_bytes(lane.length + spare) for lane in job.lanes)
            if running and need > room:
                break
            running.append(job)
            room -= need
        for job in jobs[len(running) :]:
            for lane in job.lanes:
                lane.close()
        earlier: list[Lane] = []
        for job in running:
            with self._on_behalf_of(job):
                for lane in job.lanes:
                    if not lane.is_open and not _should_wait(lane, earlier):
                        self._prefixes.start(lane, earlier)
                        job.note_reuse(lane.read)
                    earlier.append(lane)
        self._prefixes.shrink(room)  # only now, because a lane that was just started may share what goes
        return [job for job in running if not job.finished]

    def _plan(self, running: list[Job]) -> list[_Turn]:
        """Every reply gets its next token. Prompts share one chunk, the shortest first, so a long one stalls nobody."""
        lanes = [(job, lane) for job in running for lane in job.lanes if lane.is_open and lane.read < lane.length]
        turns, room = [], self._backend.chunk
        for job, lane in sorted(lanes, key=lambda pair: pair[1].length - pair[1].read):
            if lane.length - lane.read == 1:
                turns.append(_Turn(job, lane, 1))
            elif room:
                turns.append(_Turn(job, lane, min(room, lane.length - lane.read)))
                room -= turns[-1].tokens
        return turns

    def _run(self, turns: list[_Turn]) -> None:
        if not (turns := [turn for turn in turns if not turn.job.finished and not turn.job.cancelled]):
            return
        forward, advance = partial(self._forward, turns), partial(self._advance, turns)
        if self._speculator and all(lane.length - lane.read == 1 for _, lane, _ in turns):
            self._speculator.run([(job, lane) for job, lane, _ in turns], forward, advance)
        elif forward():
            advance()

    def _forward(self, turns: list[_Turn]) -> bool:
        try:
            feeds = [self._feed(turn) for turn in turns]
            results = self._backend.forward(feeds)
        except Exception as error:
            for turn in turns:
                if len(turns) == 1:
                    self._fail(turn.job, error)
                elif not turn.job.finished and self._forward([turn]):  # find out whose fault it is
                    self._advance([turn])
            return False
        for turn, feed, logits in zip(turns, feeds, results, strict=True):
            turn.lane.record(feed, logits)
        return True

    def _feed(self, turn: _Turn) -> Feed:
        feed, width = turn.lane.feed(turn.tokens), self._backend.draws_among
        return feed._replace(draws=turn.job.draws(width)) if width and feed.logits else feed

    def _advance(self, turns: list[_Turn]) -> None:
        """A job goes on for as long as it chooses what was guessed."""
        for job in dict.fromkeys(turn.job for turn in turns):
            with self._on_behalf_of(job):
                while not job.finished and all(lane.logits is not None for lane in job.lanes):
                    job.advance()
                for lane in job.lanes:
                    lane.take_back()

    @contextmanager
    def _on_behalf_of(self, job: Job) -> Iterator[None]:
        """A job that fails, fails alone. One that ends leaves its sequence warm."""
        try:
            yield
            if job.finished:
                for lane in job.lanes:
                    if self._backend.recurrent:  # while the states from before a stop are still at hand
                        lane.unread(job.kept_length)
                    self._prefixes.keep(lane)
        except Exception as error:
            self._fail(job, error)

    def _fail(self, job: Job, error: Exception) -> None:
        for lane in job.lanes:  # nobody knows how far it got, so none of it is kept
            lane.close()
        job.fail(error)


def _in_fair_order(jobs: list[Job]) -> list[Job]:
    """The page's jobs go first. Then each request has its first job, the oldest first, then each its second."""
    earlier: Counter[int] = Counter()
    ranks = {}
    for job in jobs:
        ranks[job] = not job.is_urgent, earlier[job.request]
        earlier[job.request] += 1
    return sorted(jobs, key=ranks.__getitem__)


def _should_wait(lane: Lane, earlier: list[Lane]) -> bool:
    """Whether an earlier job has yet to read a long stretch that this one begins with too."""
    reading = (other for other in earlier if other.length - other.read > _WORTH_WAITING)
    return any(lane.shared_with(other) - other.read > _WORTH_WAITING for other in reading)
