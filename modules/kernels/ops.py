"""The op set that tuned forwards are written over. Arrays, matrices, pools and plans belong to the device."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch


class Extent(NamedTuple):
    """One sequence's part of a batch: `length` tokens from `position` on, and its blocks in the pool."""

    position: int
    length: int
    blocks: Sequence[int]


class Rotary(NamedTuple):
    frequencies: torch.Tensor
    scale: float


class Ops(Protocol):
    """Activations are [tokens, width], and support `+=` and indexing by a list of rows."""

    block_size: int

    def array(self, tensor: torch.Tensor) -> Any: ...

    def matrix(self, parts: Sequence[torch.Tensor]) -> Any:
        """Weights stacked by rows, for `linear` and `embed`."""

    def block_bytes(self, layers: int, key_heads: int, head_size: int) -> int: ...

    def pool(self, blocks: int, layers: int, key_heads: int, head_size: int) -> Any:
        """Keys and values. `pool[a] = pool[b]` copies a block."""

    def plan(self, extents: Sequence[Extent], rotary: Rotary) -> Any:
        """What `attend` needs to know of a batch, worked out once for all layers."""

    def embed(self, matrix: Any, tokens: Sequence[int]) -> Any: ...

    def linear(self, rows: Any, matrix: Any, bias: Any = None) -> Any: ...

    def rms_norm(self, rows: Any, weight: Any, epsilon: float) -> Any: ...

    def swiglu(self, rows: Any) -> Any: ...

    def attend(self, qkv: Any, norms: Any, epsilon: float, window: int, pool: Any, layer: int, plan: Any) -> Any:
        """Normalise queries and keys if there are `norms`, rotate them, store keys and values, and attend."""

    def to_host(self, rows: Any) -> Any:
        """As a float32 NumPy array."""
