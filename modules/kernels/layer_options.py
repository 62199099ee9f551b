"""What varies between layers that use the same op."""

from typing import Final, Generic, Literal, NamedTuple

from modules.kernels.plans import Array

NO_WINDOW: Final = 1 << 30


class Glu(NamedTuple):
    """A gated activation. GELU is its tanh approximation, and "clamped" is gpt-oss's, with a slope and a limit."""

    kind: Literal["silu", "gelu", "clamped"] = "silu"
    slope: float = 1
    limit: float = 0


class AttentionOptions(NamedTuple, Generic[Array]):
    """What one layer's attention does."""

    head_size: int
    scale: float
    """Of the scores."""
    layer: int
    """Its place in the KV pool."""
    window: int = NO_WINDOW
    shares_cache: bool = False
    """Whether its input is only queries, and another layer has stored the keys and values."""
    qk_norms: Array | None = None
    """The weights of the RMS norms of a query and of a key, joined."""
    normalises_values: bool = False
    epsilon: float = 0
    softcap: float = 0
    sinks: Array | None = None
    """For each head, a score that takes part in the softmax and has no value."""


class DeltaRule(NamedTuple, Generic[Array]):
    """One layer's gated delta rule."""

    key_heads: int
    key_size: int
    value_size: int
    is_tiled: bool
    """Whether the value heads take the key heads in turn, as in a GGUF file, and not in runs."""
    decays: Array
    """Two rows with a value for each value head: the decay rate, and the bias of its time step."""
    norm: Array
    epsilon: float
