"""What the engine needs from a back end."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Final, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from modules.kernels.sampling_params import Draw

Logits = NDArray[np.float32]

MOST_GUESSES: Final = 7  # that one pass checks for one sequence


class Feed(NamedTuple):
    """New tokens for a sequence, and for how many of the last of them logits are wanted."""

    sequence: Any
    tokens: Sequence[int]
    logits: int
    draws: Sequence[Draw] = ()
    """One for each row of logits, or none. With them, `forward` returns the tokens drawn in place of the rows."""


class Backend(ABC):
    """For the engine's thread. A sequence is the back end's own record of the tokens that it has read."""

    description: str
    path: Literal["tuned", "general"] = "general"
    budget: int
    """The bytes that all sequences may take together."""
    context_size: int | None = None
    chunk: int = 256
    """How many prompt tokens to read in a step. A cancel and the other jobs wait that long."""
    batches: bool = False
    """Whether several feeds are faster together. If so, a `forward` that fails leaves its sequences as they were."""
    recurrent: bool = False
    """Whether `rewind` can only go back to where some `forward` began."""
    speculates: bool = False
    """Whether guesses can be read after a token, and taken back at no cost."""
    draws_among: int = 0
    """If it takes `draws`: how many logits a row has."""
    rough: "Backend | None" = None
    """A faster and less exact copy that reads the same sequences. What it adds to them must be taken back."""
    junior: "Backend | None" = None
    """A smaller model with the same tokens, and sequences of its own."""
    identity: str = ""
    """If sequences can be exported: it differs between models that compute differently."""
    decoder_start: Sequence[int] = ()
    """In an encoder-decoder model, what the decoder's tokens begin with. The prompt is then the `source`."""

    @abstractmethod
    def cache_bytes(self, length: int) -> int:
        """The most that a sequence of this length takes."""

    @abstractmethod
    def open(self, source: Sequence[int] = ()) -> Any:
        """An empty sequence."""

    @abstractmethod
    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        """Read the new tokens. Each result is [feed.logits, vocabulary], and the caller may change it."""

    @abstractmethod
    def fork(self, sequence: Any) -> Any:
        """A copy that goes its own way."""

    @abstractmethod
    def rewind(self, sequence: Any, length: int) -> int:
        """Forget all after `length` tokens, or more if it must. Returns the length that it reached."""

    def reach(self, sequence: Any, length: int) -> int:
        """What `rewind` would return. Any thread may ask."""
        return length

    def rest(self, sequence: Any) -> None:  # noqa: B027
        """Its job is over, and it waits for a prompt that continues it."""

    @abstractmethod
    def free(self, sequence: Any) -> None:
        """Give back what the sequence holds."""

    def export(self, sequence: Any, length: int) -> bytes:
        """What it knew at a length that it can reach."""
        raise NotImplementedError

    def restore(self, exported: bytes, length: int) -> Any:
        raise NotImplementedError

    def keep_to(self, cores: int) -> None:  # noqa: B027
        """Other programs leave this many. It may use fewer threads, if that changes no result."""

    def warm_up(self) -> None:
        """Compile kernels now, and not during the first reply."""
        sequence = self.open()
        self.forward([Feed(sequence, [0], 1)])
        self.free(sequence)
