"""Prompt lookup, or n-gram speculation: propose the token that followed the same tokens earlier in the text."""

from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from modules.kernels.cpu.compiling import compiled

LONGEST_MATCH: Final = 64


class Lookup(NamedTuple):
    position: int
    """Where the proposed token is in the text."""
    match_length: int

    def continued(self) -> "Lookup":
        """Return the lookup for the text with the proposed token added, which needs no search."""
        return Lookup(position=self.position + 1, match_length=min(self.match_length + 1, LONGEST_MATCH))


def prompt_lookup(tokens: NDArray[np.int64]) -> Lookup | None:
    """Return what followed the longest earlier match of the last tokens. Of equal matches, the latest counts."""
    position, length = _longest_match(tokens, LONGEST_MATCH)
    return Lookup(position=position, match_length=length) if length else None


@compiled()
def _longest_match(tokens: Any, most: int) -> tuple[int, int]:
    position = longest = 0
    last = len(tokens) - 1
    for follower in range(last, 0, -1):
        length = 0
        while length < min(most, follower) and tokens[follower - 1 - length] == tokens[last - length]:
            length += 1
        if length > longest:
            position, longest = follower, length
            if longest == most:
                break
    return position, longest
