"""The drafters that run a model: the self-draft, and a separate draft model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Final, Protocol

import numpy as np
from numpy.typing import NDArray

from modules.backends.contract import Backend, BatchItem, Logits
from modules.engine.prefix_cache import PrefixCache
from modules.engine.sampling.candidates import Candidates
from modules.engine.sequence import Sequence
from modules.engine.speculative.translation import Translation
from modules.engine.speculative.vocabulary_map import VocabularyMap

_MAX_LAG: Final = 12  # tokens by which a draft model may trail the target, or run ahead of it
_HEADROOM: Final = 2 * _MAX_LAG  # in a draft model's cache, whose tokens may be shorter than the target's
# A draft model reads only the end of a long text, or its prefill and attention would cost more than it gains.
WINDOW: Final = 512  # it starts with one to two times this
LONGEST_WINDOW: Final = 4 * WINDOW
_SINK_TOKENS: Final = 4  # it also keeps the first ones, on which attention rests when nothing else matters


class Drafter(Protocol):
    """A source of logits for draft tokens."""

    def sync(self, sequences: list[Sequence]) -> None:
        """Follow the open sequences that may speculate. It is called before each step, and computes nothing."""

    def rows_needed(self, sequence: Sequence) -> int | None:
        """Return how many rows the sequence's next draft token costs, or None if it cannot have one now."""

    def catch_up(self, sequences: list[Sequence]) -> list[Sequence]:
        """Prefill one chunk of what it has not read, and return the sequences that it can now draft for."""

    def candidates(self, sequences: list[Sequence]) -> list[Candidates | None]:
        """Return the candidates that follow each sequence's draft tokens, by the target's token ids."""

    def joined(self, first: int, second: int) -> int | None:
        """Return the target's one token for two that it drafted, if its own vocabulary made it split that."""


class SelfDrafter:
    """Drafts with a 4-bit copy of the model, or its MTP layer. That shares its cache, so it needs no prefill."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def sync(self, sequences: list[Sequence]) -> None:
        pass

    def rows_needed(self, sequence: Sequence) -> int | None:
        return 1 + len(sequence.draft_tokens) - sequence.uncommitted

    def catch_up(self, sequences: list[Sequence]) -> list[Sequence]:
        return sequences

    def candidates(self, sequences: list[Sequence]) -> list[Candidates | None]:
        results: dict[Sequence, Logits] = {}
        while behind := list(filter(self.rows_needed, sequences)):
            items = [sequence.self_draft_item(self._backend.prefill_chunk) for sequence in behind]
            results |= zip(behind, self._backend.forward(items), strict=True)
        return [Candidates(results[sequence][0]) for sequence in sequences]

    def joined(self, first: int, second: int) -> int | None:
        return None


@dataclass
class _Mirror:
    """One of the target's sequences, in the draft model."""

    sequence: Sequence
    translate: Callable[[NDArray[np.int64]], NDArray[np.int64]]
    reserved: int = 0
    """How many tokens it has room for in the cache."""
    skipped: int = 0
    """How many tokens after the sink are outside its window."""

    def follow(self, target: Sequence) -> None:
        """Take the target's tokens. The window moves in whole steps, so that a chat's next turn finds it cached."""
        tokens = self.translate(target.tokens)
        if not self.sequence.is_open or not self.skipped + WINDOW // 2 < len(tokens) <= self.skipped + LONGEST_WINDOW:
            self.skipped = max(len(tokens) // WINDOW - 1, 0) * WINDOW
        self.sequence.replace_tokens(self.windowed(tokens))
        self.reserved = self.sequence.length + _HEADROOM

    def windowed(self, tokens: NDArray[np.int64]) -> NDArray[np.int64]:
        if not self.skipped:
            return tokens
        return np.concatenate([tokens[:_SINK_TOKENS], tokens[_SINK_TOKENS + self.skipped :]])

    @property
    def lag(self) -> int:
        """How many tokens it has to prefill before it can draft."""
        return self.sequence.length - 1 - self.sequence.computed


class ModelDrafter:
    """Drafts with a smaller model. That has its own prefix cache, and a mirror of each of the target's sequences."""

    def __init__(self, backend: Backend, vocabularies: VocabularyMap | None = None) -> None:
        self._backend, self._prefix_cache, self._vocabularies = backend, PrefixCache(backend), vocabularies
        self._mirrors: dict[Sequence, _Mirror] = {}
        self._prefill_left = 0  # in this step

    def sync(self, sequences: list[Sequence]) -> None:
        known = self._mirrors
        self._mirrors = {each: known.pop(each) if each in known else self._mirror(each) for each in sequences}
        for gone in known.values():
            self._prefix_cache.insert(gone.sequence)
        room, self._prefill_left = self._backend.budget, self._backend.prefill_chunk
        for sequence, mirror in self._mirrors.items():
            mirror.follow(sequence)
            need = self._backend.cache_bytes(mirror.reserved)
            if need <= room and mirror.reserved <= (self._backend.context_size or mirror.reserved):
                room -= need
                if not mirror.sequence.is_open:
                    self._prefix_cache.open(mirror.sequence, [other.sequence for other in self._mirrors.values()])
            elif mirror.sequence.is_open:
                self._prefix_cache.insert(mirror.sequence)
                mirror.sequence = Sequence(mirror.sequence.tokens, sequence.source)
        self._prefix_cache.evict(room)

    def rows_needed(self, sequence: Sequence) -> int | None:
        """Return 1. The tokens that it trails by are not counted, as they serve all later drafts too."""
        mirror = self._mirrors.get(sequence)
        return 1 if mirror and mirror.sequence.is_open and len(sequence.draft_tokens) <= _MAX_LAG else None

    def catch_up(self, sequences: list[Sequence]) -> list[Sequence]:
        """It reads a prompt only when a draft is wanted, so the first token never waits for it."""
        for mirror in map(self._mirrors.__getitem__, sequences):
            if self._prefill_left and mirror.lag > _MAX_LAG:
                item = mirror.sequence.batch_item(min(self._prefill_left, mirror.lag))
                mirror.sequence.record(item, *self._backend.forward([item]))
                self._prefill_left -= len(item.tokens)
        return [sequence for sequence in sequences if self._mirrors[sequence].lag <= _MAX_LAG]

    def candidates(self, sequences: list[Sequence]) -> list[Candidates | None]:
        items = {sequence: item for sequence in sequences if (item := self._batch_item(sequence))}
        results = self._backend.forward(list(items.values())) if items else []
        found = {}
        for (sequence, item), rows in zip(items.items(), results, strict=True):
            self._mirrors[sequence].sequence.record(item, rows)
            if len(rows):
                found[sequence] = self._as_candidates(rows, last=item.tokens[-1])
        return [found.get(sequence) for sequence in sequences]

    def joined(self, first: int, second: int) -> int | None:
        return self._vocabularies.joined(first, second) if self._vocabularies else None

    def _mirror(self, sequence: Sequence) -> _Mirror:
        if self._vocabularies:
            translate = Translation(self._vocabularies)
            return _Mirror(Sequence(translate(sequence.tokens)), translate)
        return _Mirror(Sequence(sequence.tokens, sequence.source), lambda tokens: tokens)

    def _batch_item(self, sequence: Sequence) -> BatchItem | None:
        mirror = self._mirrors[sequence]
        own, tokens = mirror.sequence, mirror.windowed(mirror.translate(sequence.tokens_with_draft))
        if len(tokens) > mirror.reserved:
            return None
        own.replace_tokens(tokens)
        may_grow = self._vocabularies and len(tokens) > 1 and len(self._vocabularies.extensions(int(tokens[-1]))[0])
        if may_grow:  # that needs the logits before the last token too
            own.rewind(len(tokens) - 2)
        item = own.batch_item(self._backend.prefill_chunk)
        return item._replace(logit_rows=min(2, len(item.tokens))) if may_grow and item.logit_rows else item

    def _as_candidates(self, rows: Logits, last: int) -> Candidates:
        return self._vocabularies.candidates(rows, last) if self._vocabularies else Candidates(rows[-1])
