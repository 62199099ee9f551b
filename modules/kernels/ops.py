"""The op set that tuned forwards are written over, once for all devices."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol

import torch

from modules.kernels.formats.blocks import Part
from modules.kernels.formats.quantised import QuantisedFormat
from modules.kernels.layer_options import AttentionOptions, DeltaRule, Glu
from modules.kernels.plans import Array, AttentionPlan, HostArray, Plan, RecurrencePlan, Rotations
from modules.kernels.sampling_params import DeviceSamplingParams


class Batch(NamedTuple, Generic[Array]):
    """The inputs of one forward pass. All are arrays, so that a recorded pass can be replayed on another batch."""

    tokens: Array
    logit_rows: Array
    """The indices of the tokens whose logits are computed."""
    plan: Plan[Array]


class Pools(NamedTuple, Generic[Array]):
    """The arrays that hold every sequence's cache."""

    kv: tuple[Array, ...]
    states: Array
    """[slot, layer, values], in float32."""


Forward = Callable[[Batch[Array], Pools[Array]], Array]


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
    """Gated MLPs. Each matrix has all experts' rows, one expert below the other, and each bias a row for each."""

    gate: Matmul[Array]
    up: Matmul[Array]
    down: Matmul[Array]
    number: int
    activation: Glu
    gate_up_bias: Array | None = None
    down_bias: Array | None = None


class Ops(Protocol[Array]):
    """One device's ops. Activations are [tokens, width]."""

    device: torch.device
    block_size: int
    """The tokens in a block of the paged KV cache."""
    span_size: int
    """The tokens whose queries share one pass over the KV cache."""
    cache_type: str
    saved_layout: str
    """Names the layout in which matrices are saved. It changes whenever that does."""

    @property
    def sample(self) -> Callable[[Array, Sequence[DeviceSamplingParams | None]], Sequence[Any]] | None:
        """Samples on a device with its own memory. A row with parameters gives a token, and any other its logits."""

    @property
    def move_token(self) -> Callable[[Array, int, int, int], None] | None:
        """Copies a token in a KV pool from a slot to a slot, given the head size. Without it, there are no branches."""

    def prefill_chunk(self, weights: int) -> int:
        """Return how many tokens a model with this many weights should prefill in one pass."""

    def run(self, forward: Forward[Array], batch: Batch[HostArray], pools: Pools[Array]) -> Array:
        """Move the batch to the device, and return `forward(batch, pools)`. The result is valid until the next run."""

    # Weights

    def array(self, tensor: torch.Tensor) -> Array:
        """Return a float32 copy on the device."""

    def matrix(self, parts: Sequence[Part]) -> Matrix[Array]:
        """Stack the parts by rows, and keep their values."""

    def quantise(self, parts: Sequence[Part], format: QuantisedFormat) -> SavableMatrix[Array]:
        """Stack the parts by rows, and quantise them."""

    def restore(self, path: Path, format: QuantisedFormat) -> Matrix[Array]:
        """Load a matrix that was saved. Raises if the file has changed since."""

    def sparse_matrix(self, weight: Part) -> Matmul[Array]:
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

    def glu(self, rows: Array, activation: Glu, /) -> Array:
        """Return `activation(gates) * values`, where each row is its gates and then its values."""

    def gelu(self, rows: Array, /) -> Array:
        """Its tanh approximation."""

    def sigmoid_gate(self, rows: Array, logits: Array, /) -> Array:
        """Return `rows * sigmoid(logits)`. A row with fewer logits than columns uses each for a run of them."""

    def softcap(self, rows: Array, cap: float, /) -> Array:
        """Return `cap * tanh(rows / cap)`."""

    def scale(self, rows: Array, factor: float, /) -> Array: ...

    def sigmoid(self, rows: Array, /) -> Array: ...

    def tanh(self, rows: Array, /) -> Array: ...

    def add(self, left: Array, right: Array, /) -> Array: ...

    def multiply(self, left: Array, right: Array, /) -> Array: ...

    def lerp(self, start: Array, end: Array, weight: Array, /) -> Array: ...

    def join(self, left: Array, right: Array, /) -> Array:
        """Return the rows side by side."""

    def take(self, rows: Array, indices: Array) -> Array: ...

    # Experts

    def route(self, logits: Array, used: int, renormalises: bool, scales: Array | None, /) -> tuple[Array, Array]:
        """Return each token's `used` experts, and their weights: a softmax over all or only those, times `scales`."""

    def mix_experts(self, rows: Array, chosen: Array, weights: Array, experts: Experts[Array], /) -> Array:
        """Return the weighted sum of each row's experts' outputs. No other expert is read."""

    # Attention

    def kv_pool(self, blocks: int, layers: int, kv_heads: int, head_size: int) -> Array:
        """Allocate the blocks of a paged KV cache. `pool[a] = pool[b]` copies one."""

    def export_block(self, block: Array, tokens: int, head_size: int, /) -> HostArray:
        """Return a block's bytes on the host. All after its first tokens is zero, as that may be another text's."""

    def attend(
        self,
        qkv: Array,
        options: AttentionOptions[Array],
        rotations: Rotations[Array],
        pool: Array,
        plan: AttentionPlan[Array],
        /,
    ) -> Array:
        """Apply the norms, if any, and RoPE, store the keys and values in the pool, and attend."""

    # Recurrence

    def state_pool(self, slots: int, layers: int, size: int) -> Array:
        """Allocate float32 states."""

    def short_conv(
        self, rows: Array, weights: Array, silu: bool, pool: Array, layer: int, plan: RecurrencePlan[Array], /
    ) -> Array:
        """Convolve the first columns of `rows` over time, each by itself. `weights` is [tap, column], the oldest first.

        The layer's state begins with the inputs before the current one.
        """

    def delta_rule(
        self, qkv: Array, gates: Array, rule: DeltaRule[Array], pool: Array, layer: int, plan: RecurrencePlan[Array], /
    ) -> Array:
        """Run the gated delta rule, with the norm and the gate that follow it.

        The rows of `gates` end with the output gate, and then each head's write strength and time step. The layer's
        state ends with a matrix for each value head.
        """

    def token_shift(
        self, rows: Array, mixes: Array, pool: Array, layer: int, which: int, plan: RecurrencePlan[Array]
    ) -> Array:
        """Interpolate each token towards the one before it, once for each row of `mixes`.

        The result is [mix, token, width]. `which` is 0 in the time mix, and 1 in the channel mix. A layer's state is
        the last input of each, and then its WKV state.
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
