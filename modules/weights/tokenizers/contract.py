"""The interface of a tokenizer."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Tokenizer(Protocol):
    """Text to ids, and ids to bytes. A token need not be a whole character."""

    kind: str
    """One of "transformers", "gguf", "world", "pile" or "bytes"."""
    ids: NDArray[np.int64]
    """Every id that has text or ends a reply. A model's output is often padded with others."""
    bos: Sequence[int]
    """What a prompt starts with. Often nothing."""
    eos: Sequence[int]
    """What an encoder's input ends with."""
    blank: int
    """What stands for an empty prompt, because a model needs one token to begin."""
    ends: frozenset[int]
    specials: frozenset[int]
    chat_template: str | None

    def encode(self, text: str) -> list[int]:
        """Return the ids of the text alone, with no BOS or EOS added."""

    def piece(self, token: int) -> bytes:
        """Return the bytes that the token adds when it follows other text."""
