"""The op set that tuned forwards are written over, once for all devices."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from modules.kernels.formats.blocks import Part
from modules.kernels.formats.quantised import QuantisedFormat
from modules.kernels.plans import Array, AttentionPlan, HostArray, RecurrencePlan, RoPE, SequenceSlice
from modules.kernels.sampling_params import DeviceSamplingParams

Plan = TypeVar("Plan")


class Batch(NamedTuple, Generic[Array, Plan]):
    """The inputs of one forward pass. All are arrays, so that a recorded pass can be replayed on another batch."""

    tokens: Array
    logit_rows: Array
    """The indices of the tokens whose logits are computed."""
    plan: Plan


class Matmul(Protocol[Array]):
    """Weights on a device that activations can be multiplied by."""

    def multiply(self, inputs: Array, onto: Array | None = None) -> Array:
        """Return `inputs @ weights.T`, added in place to `onto` if there is one."""


class Matrix(Matmul[Array], Protocol[Array]):
    """Weights that can also serve as an embedding table."""

    def gather(self, rows: Array) -> Array:
        """Return some rows, dequantised."""


class SavableMatrix(Matrix[Array], Protocol[Array]):
    """Quantised weights, which are kept on disk because quantising is slow."""

    def save(self, path: Path) -> None: ...


class Experts(NamedTuple, Generic[Array]):
    """SwiGLU MLPs. Each matrix has all experts' rows, one expert below the other."""

    gate: Matmul[Array]
    up: Matmul[Array]
    down: Matmul[Array]
    used: int
    """How many a token goes to."""
    renormalises: bool
    """Whether the softmax is over only those."""


class Ops(Protocol[Array]):
    """One device's ops. Activations are [tokens, width], and a pool is one array that holds every sequence's cache."""

    device: torch.device
    block_size: int
    """The tokens in a block of the paged KV cache."""
    saved_layout: str
    """Names the layout in which matrices are saved. It changes whenever that does."""

    @property
    def sample(self) -> Callable[[Array, Sequence[DeviceSamplingParams | None]], Sequence[Any]] | None:
        """Samples on a device with its own memory. A row with parameters gives a token, and any other its logits."""

    @property
    def move_token(self) -> Callable[[Array, int, int, int], None] | None:
        """Copies a token in a KV pool from a slot to a slot, given the head size. Without it, there are no branches."""

    @property
    def mix_experts(self) -> Callable[[Array, Array, Experts[Array]], Array] | None:
        """Given rows and their router logits, returns the weighted sums of their experts' outputs, if it can."""

    def prefill_chunk(self, weights: int) -> int:
        """Return how many tokens a model with this many weights should prefill in one pass."""

    def run(
        self, forward: Callable[[Batch[Array, Any], Array], Array], batch: Batch[HostArray, Any], pool: Array
    ) -> Array:
        """Move the batch to the device, and return `forward(batch, pool)`. The result is valid until the next run."""

    # Weights

    def array(self, tensor: torch.Tensor) -> Array:
        """Return a float32 copy on the device."""

    def matrix(self, parts: Sequence[Part]) -> Matrix[Array]:
        """Stack the parts by rows, and keep their values."""

    def quantise(self, parts: Sequence[Part], format: QuantisedFormat) -> SavableMatrix[Array]:
        """Stack the parts by rows, and quantise them."""

    def restore(self, path: Path, format: QuantisedFormat) -> Matrix[Array]:
        """Load a matrix that was saved. Raises if the file has changed since."""

    def sparse_matrix(self, weight: torch.Tensor) -> Matmul[Array]:
        """Return weights that are only for `squared_relu_linear`."""

    def self_draft(self, part: object) -> object:
        """Return a 4-bit copy of a matrix, and any other part of a layer as it is."""

    def draft_head(self, head: Matmul[Array]) -> Matmul[Array]:
        """Return an LM head that is faster, if there is one. Only its highest logits need to be accurate."""

    # Activations

    def embed(self, matrix: Matrix[Array], tokens: Array) -> Array: ...

    def linear(self, rows: Array, matrix: Matmul[Array], bias: Array | None = None, onto: Array | None = None) -> Array:
        """Return `rows @ matrix.T + bias`, added in place to `onto` if there is one."""

    def squared_relu_linear(self, rows: Array, matrix: Matmul[Array]) -> Array:
        """Return `relu(rows) ** 2 @ matrix.T`."""

    def rms_norm(self, rows: Array, weight: Array, epsilon: float, /) -> Array: ...

    def layer_norm(self, rows: Array, weight_and_bias: Array, epsilon: float, /) -> Array: ...

    def swiglu(self, rows: Array, /) -> Array: ...

    def geglu(self, rows: Array, /) -> Array:
        """As `swiglu`, with GELU's tanh approximation."""

    def scale(self, rows: Array, factor: float, /) -> Array: ...

    def sigmoid(self, rows: Array, /) -> Array: ...

    def tanh(self, rows: Array, /) -> Array: ...

    def add(self, left: Array, right: Array, /) -> Array: ...

    def multiply(self, left: Array, right: Array, /) -> Array: ...

    def lerp(self, start: Array, end: Array, weight: Array, /) -> Array: ...

    def take(self, rows: Array, indices: Array) -> Array: ...

    def to_host(self, array: Array) -> NDArray[np.float32]: ...

    # Attention

    def kv_block_bytes(self, layers: int, kv_heads: int, head_size: int) -> int: ...

    def kv_pool(self, blocks: int, layers: int, kv_heads: int, head_size: int) -> Array:
        """Allocate the blocks of a paged KV cache. `pool[a] = pool[b]` copies one."""

    def plan_attention(self, slices: Sequence[SequenceSlice], rope: RoPE) -> AttentionPlan[HostArray]: ...

    def attend(
        self,
        qkv: Array,
        qk_norms: Array | None,
        epsilon: float,
        window: int,
        pool: Array,
        layer: int,
        plan: AttentionPlan[Array],
    ) -> Array:
        """Apply the QK norms, if any, and RoPE, store the keys and values in the pool, and attend."""

    # Recurrence

    def state_pool(self, slots: int, layers: int, size: int) -> Array:
        """Allocate float32 states. A layer's is the last input of its time mix and channel mix, then its WKV state."""

    def token_shift(
        self, rows: Array, mixes: Array, pool: Array, layer: int, which: int, plan: RecurrencePlan[Array]
    ) -> Array:
        """Interpolate each token towards the one before it, once for each row of `mixes`.

        The result is [mix, token, width]. `which` is 0 in the time mix, and 1 in the channel mix.
        """

    def wkv(
        self, rows: tuple[Array, ...], vectors: Array, heads: int, pool: Array, layer: int, plan: RecurrencePlan[Array]
    ) -> Array:
        """Run RWKV's WKV recurrence, with the norm and the gate that follow it.

        Version  Rows                                        Vectors
        4        receptance, key, value (and no heads)       decay, bonus
        6        receptance, key, value, gate, decay         norm weight and bias, decay, bonus
        7        receptance, key, value, gate, decay, rate   norm weight and bias, k_k, k_a, r_k
        """
