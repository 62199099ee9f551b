"""Gemma 4's per-layer inputs: each layer gets an embedding of its own for every token."""

from dataclasses import replace
from typing import Generic, NamedTuple

import numpy as np
from numpy.typing import NDArray

from modules.backends.architectures.layers.reader import LayerReader, Linear, Projection
from modules.backends.architectures.layers.sublayer import Pass
from modules.kernels.formats.blocks import dense
from modules.kernels.plans import Array
from modules.weights.checkpoint import LAYER_EMBEDDINGS, Checkpoint


class LayerEmbeddings:
    """The table. It is half of a small model, and a token needs one row, so it stays in the file."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        self._shape = (config.num_hidden_layers, config.hidden_size_per_layer_input)
        self._read = checkpoint.row_reader(LAYER_EMBEDDINGS, (config.vocab_size, self._shape[0] * self._shape[1]))

    def __call__(self, tokens: NDArray[np.int64]) -> NDArray[np.float32]:
        """Return the tokens' share of the inputs, as [layer, token, width]."""
        rows = dense(self._read(tokens)).float().numpy()
        return np.ascontiguousarray(
            rows.reshape(-1, *self._shape).swapaxes(0, 1) * np.float32((self._shape[1] / 2) ** 0.5)
        )


class LayerInput(NamedTuple, Generic[Array]):
    """Lets the residual stream gate the mean of a layer's own embedding and a projection of the main one."""

    layer: int
    projection: Linear[Array]
    norm: Array
    epsilon: float
    gate: Linear[Array]
    out: Linear[Array]

    def forward(self, context: Pass[Array], rows: Array) -> Array:
        ops, _, plan, embedded = context
        assert embedded is not None and plan.layer_inputs is not None
        projected = ops.rms_norm(ops.linear(embedded, *self.projection), self.norm, self.epsilon)
        return ops.multiply(ops.gelu(ops.linear(rows, *self.gate)), ops.add(projected, plan.layer_inputs[self.layer]))


def load_layer_input(reader: LayerReader[Array]) -> LayerInput[Array]:
    config, model = reader.config, replace(reader, prefix="model")
    width, size, layers = config.hidden_size, config.hidden_size_per_layer_input, config.num_hidden_layers
    return LayerInput(
        layer=reader.index,
        projection=model.linear(
            width, Projection("per_layer_model_projection", layers * size).part(reader.index, layers)
        ),
        norm=model.norm("per_layer_projection_norm", size=size, scale=0.5**0.5),
        epsilon=reader.epsilon * width,  # in place of dividing the projection by the root of the width
        gate=reader.linear(width, Projection("per_layer_input_gate", size)),
        out=reader.linear(size, Projection("per_layer_projection", width)),
    )
