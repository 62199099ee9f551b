"""The interface between the engine and a back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final, Generic, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypeVar

from modules.kernels.sampling_params import DeviceSamplingParams
from modules.weights.tokenizers.contract import Tokenizer

Logits = NDArray[np.float32]
Cache = TypeVar("Cache", default=Any)
"""A back end's own record of one sequence, such as a block table. The engine only passes it back."""

MAX_DRAFT_TOKENS: Final = 7  # that a pass verifies for one sequence, where each length needs a snapshot or a CUDA graph
_LONG_DRAFT_TOKENS: Final = 47  # elsewhere
STATE_PART: Final = "state"


class BatchItem(NamedTuple, Generic[Cache]):
    """One sequence's new tokens in a forward pass."""

    cache: Cache
    tokens: Sequence[int]
    logit_rows: int
    """How many of the last tokens need logits."""
    sampling: Callable[[], Sequence[DeviceSamplingParams]] = tuple
    """Gives parameters for each row of logits, or none. With them, `forward` returns sampled tokens for the rows.

    It is called once the pass is queued on the device, so that the host and the device work at the same time.
    """
    branches: Sequence[int] = ()
    """For each of the last tokens, the index of the earlier one that it is an alternative to, in a token tree."""
    snapshots: Sequence[int] = ()
    """The lengths, from before its tokens to after them, that the cache should be able to rewind to later."""
    long_rope: bool = False
    """Whether the whole sequence is longer than the back end's `rope_switch`."""


class CachePart(NamedTuple):
    """A piece of a sequence's cache, which depends only on its tokens up to `end`."""

    end: int
    name: str


class Backend(ABC, Generic[Cache]):
    """A loaded model that computes logits, and owns every sequence's cache. Only the engine's thread may use it."""

    description: str
    path: Literal["tuned", "general"] = "general"
    budget: int
    """The bytes that all sequences' caches may take together."""
    context_size: int | None = None
    prefill_chunk: int = 256
    """How many tokens to prefill in a step. A cancel and the other jobs wait that long."""
    batches: bool = False
    """Whether several items are faster in one pass. If so, a `forward` that fails leaves its caches as they were."""
    recurrent: bool = False
    """Whether it keeps a state for each of the latest tokens, and can otherwise only rewind to a snapshot."""
    rope_switch: int = 0
    """The length past which LongRoPE turns every position differently, so that all are computed again. Or 0."""
    speculates: bool = False
    """Whether it can verify draft tokens, and roll rejected ones back at no cost."""
    verifies_branches: bool = False
    """Whether an item may have `branches`."""
    device_vocabulary_size: int = 0
    """The vocabulary size if it samples on its device, and else 0."""
    self_draft: "Backend[Cache] | None" = None
    """A quantised copy of the model, or its MTP layer, which shares its caches. What it adds must be rolled back."""
    draft_model: "Backend | None" = None
    """A smaller model, with caches of its own."""
    draft_tokenizers: tuple[Tokenizer, Tokenizer] | None = None
    """Its own tokenizer and the draft model's, if their vocabularies differ."""
    identity: str = ""
    """The disk cache's key for this model, or empty if its caches cannot be exported."""
    decoder_start: Sequence[int] = ()
    """In an encoder-decoder model, what the decoder's tokens begin with. The prompt is then the `source`."""

    @property
    def max_draft_tokens(self) -> int:
        """How many draft tokens a pass may verify for one sequence."""
        return MAX_DRAFT_TOKENS if self.recurrent or self.device_vocabulary_size else _LONG_DRAFT_TOKENS

    @abstractmethod
    def cache_bytes(self, length: int) -> int:
        """Return the most memory that a sequence of this length takes."""

    def held_bytes(self, cache: Cache, length: int) -> int:
        """Return the memory that a sequence takes while it does not grow."""
        return self.cache_bytes(length)

    @abstractmethod
    def open(self, source: Sequence[int] = ()) -> Cache:
        """Return the cache of an empty sequence."""

    @abstractmethod
    def forward(self, items: Sequence[BatchItem[Cache]]) -> list[Logits]:
        """Add each item's tokens to its cache. Returns [logit_rows, vocabulary] for each, which the caller owns."""

    @abstractmethod
    def fork(self, cache: Cache) -> Cache:
        """Return an independent copy, which shares memory where it can."""

    @abstractmethod
    def rewind(self, cache: Cache, length: int) -> int:
        """Drop all after `length` tokens, or more if it must. Returns the length that is left."""

    def rewind_point(self, cache: Cache, length: int) -> int:
        """Return what `rewind` would, and change nothing. Thread-safe."""
        return length

    def keep_branch(self, cache: Cache, stored_at: int, position: int) -> None:
        """Put a branch's token in the place of the one that it was an alternative to."""
        raise NotImplementedError

    def compact(self, cache: Cache) -> None:
        """Free what only decode needs, as the sequence enters the prefix cache."""

    @abstractmethod
    def free(self, cache: Cache) -> None:
        """Release the cache's memory."""

    def parts(self, length: int) -> Iterator[CachePart]:
        """Yield the parts that restore a cache at a rewind point. Thread-safe."""
        raise NotImplementedError

    def export(self, cache: Cache, part: CachePart) -> list[NDArray[Any]]:
        """Return a part as arrays. Thread-safe, while the cache does not change."""
        raise NotImplementedError

    def restore(self, cache: Cache, length: int, read: Callable[[CachePart], list[NDArray[Any]]]) -> None:
        """Fill an empty cache from its parts."""
        raise NotImplementedError

    def become_draft(self) -> None:
        """Run faster where it can, because from now on only its highest logits need to be accurate."""

    def limit_threads(self, free_cores: int) -> None:
        """Adapt to the cores that other programs leave, if that changes no result."""

    def warm_up(self) -> None:
        """Compile kernels now, and not during the first reply."""
        cache = self.open()
        self.forward([BatchItem(cache, [0], logit_rows=1)])
        self.free(cache)
