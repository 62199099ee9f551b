"""Prompt lookup, or n-gram speculation: propose the token that followed the same tokens earlier in the text."""

from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

LONGEST_MATCH: Final = 12


class Lookup(NamedTuple):
    token: int
    match_length: int


def prompt_lookup(tokens: NDArray[np.int64]) -> Lookup | None:
    """Return what followed the longest earlier match of the last tokens. Of equal matches, the latest counts."""
    followers, length = np.flatnonzero(tokens[:-1] == tokens[-1]) + 1, 1
    while length < min(LONGEST_MATCH, len(tokens)):
        longer = followers[followers > length]
        longer = longer[tokens[longer - length - 1] == tokens[-length - 1]]
        if not len(longer):
            break
        followers, length = longer, length + 1
    return Lookup(token=int(tokens[followers[-1]]), match_length=length) if len(followers) else None
