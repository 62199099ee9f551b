"""The scheduler: continuous batching with chunked prefill. A step admits jobs, runs one pass, and advances them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Final, NamedTuple

from modules.backends.contract import Backend, BatchItem
from modules.engine.job import Job
from modules.engine.prefix_cache import PrefixCache
from modules.engine.sequence import Sequence
from modules.engine.speculative.speculator import Speculator

RUNNING_JOBS: Final = 32
_WORTH_WAITING: Final = 16  # shared prompt tokens that an earlier job is about to prefill


class _Scheduled(NamedTuple):
    """A sequence in this step's batch, and how many of its tokens are to be computed."""

    job: Job
    sequence: Sequence
    tokens: int


class Scheduler:
    def __init__(self, backend: Backend, prefix_cache: PrefixCache) -> None:
        self._backend, self._prefix_cache = backend, prefix_cache
        self._speculator = Speculator(backend) if backend.speculates else None

    def step(self, jobs: list[Job]) -> None:
        for job in jobs:
            with self._isolated(job):
                job.prepare()
        running = self._admit(_in_fair_order([job for job in jobs if not job.finished]))
        if self._speculator:
            self._speculator.sync(running)
        scheduled = self._schedule(running)
        for batch in [scheduled] if self._backend.batches and scheduled else [[each] for each in scheduled]:
            self._run(batch)

    def _admit(self, jobs: list[Job]) -> list[Job]:
        """Open and return the first jobs that fit. The rest are preempted, and prefill again later."""
        running: list[Job] = []
        room, spare = self._backend.budget, self._backend.max_draft_tokens if self._speculator else 0
        for job in jobs[:RUNNING_JOBS]:
            need = sum(self._backend.cache_bytes(sequence.length + spare) for sequence in job.sequences)
            if running and need > room:
                break
            running.append(job)
            room -= need
        for job in jobs[len(running) :]:
            for sequence in job.sequences:
                sequence.close()
        earlier: list[Sequence] = []
        for job in running:
            with self._isolated(job):
                for sequence in job.sequences:
                    sequence.choose_rope(self._backend.rope_switch)
                    if not sequence.is_open and (awaited := _worth_waiting_for(sequence, earlier)) is not None:
                        job.note_shared_prefill(awaited.computed)
                    elif not sequence.is_open:
                        self._prefix_cache.open(sequence, earlier)
                        job.note_cache_hit(sequence.computed)
                    earlier.append(sequence)
        self._prefix_cache.evict(room)  # only now, so that the sequences just opened could still hit what goes
        return [job for job in running if not job.finished]

    def _schedule(self, running: list[Job]) -> list[_Scheduled]:
        """Schedule every decode. Prefills share one chunk, the shortest first, so that a long one stalls nobody."""
        pending = [
            (sequence.length - sequence.computed, job, sequence)
            for job in running
            for sequence in job.sequences
            if sequence.is_open and sequence.computed < sequence.length
        ]
        scheduled, room = [], self._backend.prefill_chunk
        for left, job, sequence in sorted(pending, key=lambda entry: entry[0]):
            if left == 1:
                scheduled.append(_Scheduled(job, sequence, tokens=1))
            elif room:
                scheduled.append(_Scheduled(job, sequence, tokens=min(room, left)))
                room -= scheduled[-1].tokens
        return scheduled

    def _run(self, batch: list[_Scheduled]) -> None:
        batch = [each for each in batch if not each.job.finished and not each.job.cancelled]
        if not batch:
            return
        forward, advance = partial(self._forward, batch), partial(self._advance, batch)
        if self._speculator and all(self._may_draft(each.sequence) for each in batch):
            self._speculator.run([(job, sequence) for job, sequence, _ in batch], forward, advance)
        elif forward():
            advance()

    def _may_draft(self, sequence: Sequence) -> bool:
        nears_switch = 0 <= self._backend.rope_switch - sequence.length < self._backend.max_draft_tokens
        return sequence.length - sequence.computed == 1 and not nears_switch

    def _forward(self, batch: list[_Scheduled]) -> bool:
        """Run one pass, and return whether it worked. If not, retry each sequence alone, so that only one job fails."""
        try:
            items = [self._batch_item(each) for each in batch]
            results = self._backend.forward(items)
        except Exception as error:
            for each in batch:
                if len(batch) == 1:
                    self._fail(each.job, error)
                elif not each.job.finished and self._forward([each]):
                    self._advance([each])
            return False
        for each, item, logits in zip(batch, items, results, strict=True):
            each.sequence.record(item, logits)
        return True

    def _batch_item(self, scheduled: _Scheduled) -> BatchItem:
        item, width = scheduled.sequence.batch_item(scheduled.tokens), self._backend.device_vocabulary_size
        if not width or not item.logit_rows:
            return item
        return item._replace(sampling=partial(scheduled.job.device_sampling, width))

    def _advance(self, batch: list[_Scheduled]) -> None:
        """Let each job sample for as long as it accepts its draft tokens, and roll back the rest."""
        for job in dict.fromkeys(each.job for each in batch):
            with self._isolated(job):
                while not job.finished and all(sequence.logits is not None for sequence in job.sequences):
                    job.advance()
                for sequence in job.sequences:
                    sequence.roll_back()

    @contextmanager
    def _isolated(self, job: Job) -> Iterator[None]:
        """Let an error fail only this job. If the job finishes, its sequences go to the prefix cache."""
        try:
            yield
            if job.finished:
                for sequence in job.sequences:
                    if self._backend.recurrent:  # now, while it still has the snapshots from before a stop
                        sequence.rewind(job.kept_length)
                    self._prefix_cache.insert(sequence)
        except Exception as error:
            self._fail(job, error)

    def _fail(self, job: Job, error: Exception) -> None:
        for sequence in job.sequences:  # its cache may be half written, so none of it is kept
            sequence.close()
        job.fail(error)


def _in_fair_order(jobs: list[Job]) -> list[Job]:
    """Sort the page's jobs first. Then each request has its first job, the oldest first, then each its second."""
    earlier: Counter[int] = Counter()
    ranks = {}
    for job in jobs:
        ranks[job] = not job.is_urgent, earlier[job.request]
        earlier[job.request] += 1
    return sorted(jobs, key=ranks.__getitem__)


def _worth_waiting_for(sequence: Sequence, earlier: list[Sequence]) -> Sequence | None:
    """Return an earlier one that is about to prefill a long prefix of this sequence, which will then be a cache hit."""
    prefilling = (other for other in earlier if other.length - other.computed > _WORTH_WAITING)
    return next(
        (other for other in prefilling if sequence.common_prefix(other) - other.computed > _WORTH_WAITING), None
    )
