"""A model's own multi-token-prediction (MTP) layer, which guesses the token after the next.

At each position it reads that token and the model's last hidden state before it. So it has a place in the KV cache,
and keeps that hidden state as a recurrent one.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Final, Generic, NamedTuple

import torch

from modules.backends.architectures.layers.reader import LayerReader, Linear, Projection
from modules.backends.architectures.layers.short_conv import ShortConv
from modules.backends.architectures.layers.sublayer import DecoderLayer, Pass
from modules.kernels.plans import Array

MTP_WEIGHT: Final = "mtp.fc.weight"


class MtpLayer(NamedTuple, Generic[Array]):
    shift: ShortConv[Array]
    """Gives each position the row of the one before it."""
    embedding_norm: Array
    hidden_norm: Array
    projection: Linear[Array]
    layer: DecoderLayer[Array]
    norm: Array
    epsilon: float

    def follow(self, context: Pass[Array], embedded: Array, hidden: Array) -> Array:
        """Cache some tokens, given the model's hidden states after them. Returns the stream after its attention."""
        ops, before = context.ops, self.shift.forward(context, hidden)
        both = (
            ops.rms_norm(embedded, self.embedding_norm, self.epsilon),
            ops.rms_norm(before, self.hidden_norm, self.epsilon),
        )
        return self.layer.mixer.forward(context, ops.linear(ops.join(*both), *self.projection))

    def draft(self, context: Pass[Array], embedded: Array) -> Array:
        """Guess the hidden state after one token of each sequence, and keep it for the next guess."""
        x = self.follow(context, embedded, hidden=embedded)  # a single token reads only the kept state
        hidden = context.ops.rms_norm(self.layer.finish(context, x), self.norm, self.epsilon)
        self.shift.forward(context, hidden)
        return hidden


def load_mtp(
    model: LayerReader[Array], load_layer: Callable[[LayerReader[Array]], DecoderLayer[Array]]
) -> MtpLayer[Array]:
    reader, width = replace(model, prefix="mtp"), model.config.hidden_size
    previous_only = reader.ops.array(torch.stack([torch.ones(width), torch.zeros(width)]))
    return MtpLayer(
        shift=ShortConv(weights=previous_only, silu=False, layer=reader.cache.add_state(width)),
        embedding_norm=reader.norm("pre_fc_norm_embedding"),
        hidden_norm=reader.norm("pre_fc_norm_hidden"),
        projection=reader.linear(2 * width, Projection("fc", width)),
        layer=load_layer(replace(model, prefix="mtp.layers.0", index=model.config.num_hidden_layers)),
        norm=reader.norm("norm"),
        epsilon=reader.epsilon,
    )
