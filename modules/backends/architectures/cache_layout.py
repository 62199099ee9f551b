"""The caches that a model's layers need. Each layer states its own as it loads."""

from typing import NamedTuple

from modules.kernels.layer_options import NO_WINDOW


class KvShape(NamedTuple):
    """What the attention layers that share a pool of blocks have in common."""

    kv_heads: int
    head_size: int
    window: int = NO_WINDOW


class CacheLayout:
    """A KV pool for each shape of attention, and one pool of recurrent states."""

    def __init__(self) -> None:
        self.kv_layers: dict[KvShape, int] = {}
        """How many layers each pool has."""
        self.state_layers = self.state_size = 0

    @property
    def layers(self) -> int:
        return sum(self.kv_layers.values()) + self.state_layers

    def add_kv(self, shape: KvShape) -> tuple[int, int]:
        """Make room for an attention layer, and return its pool and its place there."""
        self.kv_layers[shape] = self.kv_layers.get(shape, 0) + 1
        return self.last_kv(shape)

    def last_kv(self, shape: KvShape) -> tuple[int, int]:
        """Return the pool and the place of the latest layer of a shape, for one that reads its cache."""
        return list(self.kv_layers).index(shape), self.kv_layers[shape] - 1

    def add_state(self, size: int) -> int:
        """Make room for a layer's state of this many floats, and return its place."""
        self.state_layers, self.state_size = self.state_layers + 1, max(self.state_size, size)
        return self.state_layers - 1
