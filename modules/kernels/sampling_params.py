"""What the engine tells a device that samples for it."""

from typing import Any, Final, NamedTuple

FAILED: Final = -1  # the token from logits that are not numbers, or are all banned


class Draw(NamedTuple):
    """How to choose a token from a row of logits, in this order. It is what the engine's samplers would do."""

    repeated: Any
    """The tokens that `penalty` applies to."""
    penalty: float
    lowered: Any
    """Tokens whose logits lose `amounts`. One may be named twice, and an infinite amount bans it."""
    amounts: Any
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    noise: int | None
    """Where the random numbers of this position start. None takes the likeliest."""
