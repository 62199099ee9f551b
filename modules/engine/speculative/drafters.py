"""The drafters that run a model: the self-draft, and a separate draft model."""

from typing import Final, Protocol

from modules.backends.contract import Backend, Logits
from modules.engine.prefix_cache import PrefixCache
from modules.engine.sequence import Sequence

_MAX_LAG: Final = 12  # tokens by which a draft model may trail the target, or run ahead of it


class Drafter(Protocol):
    """A source of logits for draft tokens."""

    def sync(self, sequences: list[Sequence]) -> None:
        """Catch up with the open sequences that may speculate. It is called before each step."""

    def rows_needed(self, sequence: Sequence) -> int | None:
        """Return how many rows the sequence's next draft token costs, or None if it cannot have one now."""

    def logits(self, sequences: list[Sequence]) -> list[Logits | None]:
        """Return the logits that follow each sequence's draft tokens."""


class SelfDrafter:
    """Drafts with a 4-bit copy of the model. That shares the target's KV cache, so it needs no prefill."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def sync(self, sequences: list[Sequence]) -> None:
        pass

    def rows_needed(self, sequence: Sequence) -> int | None:
        return 1 + len(sequence.draft_tokens) - sequence.uncommitted

    def logits(self, sequences: list[Sequence]) -> list[Logits | None]:
        return [rows[0] for rows in self._backend.forward([sequence.self_draft_item() for sequence in sequences])]


class ModelDrafter:
    """Drafts with a smaller model. That has its own prefix cache, and a mirror of each of the target's sequences."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._prefix_cache = backend, PrefixCache(backend)
        self._mirrors: dict[Sequence, Sequence] = {}

    def sync(self, sequences: list[Sequence]) -> None:
        room, admitted = self._backend.budget, []
        for sequence in sequences:
            need = self._backend.cache_bytes(sequence.length + _MAX_LAG)
            if need <= room and self._fits_context(sequence):
                admitted.append(sequence)
                room -= need
        for gone in self._mirrors.keys() - admitted:
            self._prefix_cache.insert(self._mirrors.pop(gone))
        for sequence in admitted:
            if sequence not in self._mirrors:
                mirror = Sequence(sequence.tokens, sequence.source)
                self._prefix_cache.open(mirror, self._mirrors.values())
                self._mirrors[sequence] = mirror
        self._prefix_cache.evict(room)
        left = self._backend.prefill_chunk
        for sequence, mirror in self._mirrors.items():
            mirror.replace_tokens(sequence.tokens)
            if left and sequence.computed - mirror.computed > _MAX_LAG:
                item = mirror.batch_item(min(left, sequence.computed - mirror.computed))
                mirror.record(item, *self._backend.forward([item]))
                left -= len(item.tokens)

    def rows_needed(self, sequence: Sequence) -> int | None:
        """Return 1 if it is close behind. The tokens that it trails by are not counted, as they are due anyway."""
        mirror = self._mirrors.get(sequence)
        return 1 if mirror and sequence.computed - mirror.computed <= _MAX_LAG else None

    def logits(self, sequences: list[Sequence]) -> list[Logits | None]:
        mirrors = [self._mirrors[sequence] for sequence in sequences]
        for sequence, mirror in zip(sequences, mirrors, strict=True):
            mirror.replace_tokens(sequence.tokens_with_draft)
        items = [mirror.batch_item(self._backend.prefill_chunk) for mirror in mirrors]
        results = self._backend.forward(items)
        for mirror, item, rows in zip(mirrors, items, results, strict=True):
            mirror.record(item, rows)
        return [rows[-1] if len(rows) else None for rows in results]

    def _fits_context(self, sequence: Sequence) -> bool:
        return not self._backend.context_size or sequence.length + _MAX_LAG <= self._backend.context_size
