"""The op set that tuned forwards are written over. Arrays, matrices, pools and plans belong to the device."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from modules.kernels.sampling_params import Draw


class Extent(NamedTuple):
    """One sequence's part of a batch: `length` tokens from `position` on, and its blocks in the pool."""

    position: int
    length: int
    blocks: Sequence[int]


class Run(NamedTuple):
    """The same in a recurrent model: the slot of the state to start from, and slots for those after its last tokens."""

    source: int
    length: int
    targets: Sequence[int]


class Rotary(NamedTuple):
    frequencies: torch.Tensor
    scale: float


class Batch(NamedTuple):
    """All that a pass depends on, as arrays: so a pass can be replayed on others of the same shapes."""

    tokens: Any
    wanted: Any
    """The rows whose logits are computed."""
    plan: Any


class Ops(Protocol):
    """Activations are [tokens, width], and support arithmetic, slices and indexing by an array of rows."""

    device: torch.device
    block_size: int
    quantised_format: str
    """It changes whenever what `save` writes does."""

    @property
    def sample(self) -> Callable[[Any, Sequence[Draw | None]], Sequence[Any]] | None:
        """On a device with its own memory. For each row of logits: the token drawn, or without a draw the row."""

    def chunk(self, weights: int) -> int:
        """How many prompt tokens a model of this many weights should read in one pass."""

    def run(self, forward: Callable[[Batch, Any], Any], batch: Batch, pool: Any) -> Any:
        """`forward(batch, pool)`, with the batch on the device. The result holds until the next run."""

    # Weights

    def array(self, tensor: torch.Tensor) -> Any: ...

    def matrix(self, parts: Sequence[torch.Tensor], bits: int | None = None) -> Any:
        """Weights stacked by rows, for `linear` and `embed`. `bits` quantises them."""

    def sparse_matrix(self, weight: torch.Tensor) -> Any:
        """For `squared_relu_linear` alone."""

    def rough(self, part: Any) -> Any:
        """A 4-bit copy of a matrix, and anything else as it is."""

    def rough_head(self, head: Any) -> Any:
        """Likewise, for `linear` alone. Only the highest results need to be close."""

    def save(self, matrix: Any, path: Path) -> None: ...

    def restore(self, path: Path) -> Any:
        """The matrix that `save` wrote. Raises if the file has changed since."""

    # Rows

    def embed(self, matrix: Any, tokens: Any) -> Any: ...

    def linear(self, rows: Any, matrix: Any, bias: Any = None, onto: Any = None) -> Any:
        """The result is added in place to `onto`, if there is one."""

    def squared_relu_linear(self, rows: Any, matrix: Any) -> Any: ...

    def rms_norm(self, rows: Any, weight: Any, epsilon: float) -> Any: ...

    def layer_norm(self, rows: Any, weight_and_bias: Any, epsilon: float) -> Any: ...

    def swiglu(self, rows: Any) -> Any: ...

    def sigmoid(self, rows: Any) -> Any: ...

    def tanh(self, rows: Any) -> Any: ...

    def to_host(self, array: Any) -> Any:
        """As a float32 NumPy array."""

    # Attention

    def block_bytes(self, layers: int, key_heads: int, head_size: int) -> int: ...

    def pool(self, blocks: int, layers: int, key_heads: int, head_size: int) -> Any:
        """Keys and values. `pool[a] = pool[b]` copies a block."""

    def plan(self, extents: Sequence[Extent], rotary: Rotary) -> Any:
        """What `attend` needs to know of a batch, worked out once for all layers."""

    def attend(self, qkv: Any, norms: Any, epsilon: float, window: int, pool: Any, layer: int, plan: Any) -> Any:
        """Normalise queries and keys if there are `norms`, rotate them, store keys and values, and attend."""

    # Recurrence

    def states(self, slots: int, layers: int, size: int) -> Any:
        """A float32 pool. A layer's state is the last input of each of its two mixes, and then its memory."""

    def shift(self, rows: Any, shares: Any, pool: Any, layer: int, which: int, plan: Any) -> Any:
        """[share, token, width]: each token moved towards the one before it. `which` is the mix, 0 or 1."""

    def recur(self, rows: tuple[Any, ...], vectors: Any, heads: int, pool: Any, layer: int, plan: Any) -> Any:
        """RWKV's memory, with the norm and the gate that follow it.

        Version  Rows                                        Vectors
        4        receptance, key, value (and no heads)       decay, bonus
        6        receptance, key, value, gate, decay         norm weight and bias, decay, bonus
        7        receptance, key, value, gate, decay, rate   norm weight and bias, k_k, k_a, r_k
        """
