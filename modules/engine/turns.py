"""Find where a prompt's turns end. An edit, a regenerate or a side request goes back to such a place."""

from collections.abc import Container, Sequence
from itertools import pairwise
from typing import Final

_MARKUP: Final = 8  # special tokens that are no further apart belong to one boundary
_WORTH_KEEPING: Final = 32  # tokens
_LATEST: Final = 3


def turn_boundaries(tokens: Sequence[int], specials: Container[int]) -> list[int]:
    """Return the lengths at which its first long message and its last few end, as the special tokens show them."""
    places = [at for at, token in enumerate(tokens) if token in specials]
    ends = [at for before, at in pairwise([0, *places]) if at - before > _MARKUP and at >= _WORTH_KEEPING]
    return ends[:1] + ends[1:][-_LATEST:]
