"""What the engine needs from a back end and from its tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]


@dataclass(frozen=True)
class LoadOptions:
    """How to load a model. These are the keywords of `load_model`, and the command-line flags of the same names."""

    cpu: bool = False
    threads: int | None = None
    ctx_size: int | None = None
    rwkv_strategy: str | None = None
    trust_remote_code: bool = False


class Feed(NamedTuple):
    """New tokens for a sequence, and for how many of the last of them logits are wanted."""

    sequence: Any
    tokens: Sequence[int]
    logits: int


class Backend(Protocol):
    """Only the engine's thread calls these. A sequence is the back end's own record of the tokens that it has read."""

    description: str
    context_size: int | None

    def open(self) -> Any:
        """An empty sequence."""

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        """Read the new tokens. Each result is [feed.logits, vocabulary], and the caller may change it."""

    def free(self, sequence: Any) -> None:
        """Give back what the sequence holds."""


class Tokenizer(Protocol):
    """Text to ids, and ids to bytes. A token need not be a whole character."""

    vocabulary: str
    """Which kind it is: "transformers", "world", "pile" or "bytes"."""
    ids: NDArray[np.int64]
    """Every id that has text or ends a reply. A model's output is often padded with others."""
    bos: Sequence[int]
    """What a prompt starts with. Often nothing."""
    blank: int
    """What stands for an empty prompt, because a model needs one token to begin."""
    ends: frozenset[int]
    specials: frozenset[int]
    chat_template: str | None

    def encode(self, text: str) -> list[int]:
        """The ids of the text alone, with no BOS or EOS added."""

    def piece(self, token: int) -> bytes:
        """What the token adds when it follows other text."""
