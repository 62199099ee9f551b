"""RWKV-6: a token shift and a decay that depend on the token, through low-rank projections."""

from typing import Final, Generic, NamedTuple

import torch

from modules.backends.architectures.layers.reader import Linear
from modules.backends.architectures.layers.rwkv_mixes import RwkvLayer, RwkvReader
from modules.backends.architectures.rwkv import RwkvVersion
from modules.kernels.ops import Matmul, Ops
from modules.kernels.plans import Array


class _Projections(NamedTuple, Generic[Array]):
    receptance: Matmul[Array]
    key: Matmul[Array]
    value: Matmul[Array]
    gate: Matmul[Array]
    decay_down: Matmul[Array]
    decay_up: Matmul[Array]
    mix_down: Matmul[Array]
    mix_ups: list[Linear[Array]]
    """For the inputs of the decay, key, value, receptance and gate."""

    def forward(self, ops: Ops[Array], shifted: Array, first_values: Array | None) -> tuple[Array, ...]:
        linear, (x, previous, mixed) = ops.linear, shifted
        low_rank = ops.tanh(linear(mixed, self.mix_down))
        rank = low_rank.shape[1] // 5
        w, k, v, r, g = (
            ops.lerp(x, previous, linear(low_rank[:, index * rank : (index + 1) * rank], *up))
            for index, up in enumerate(self.mix_ups)
        )
        decay = linear(ops.tanh(linear(w, self.decay_down)), self.decay_up)
        return linear(r, self.receptance), linear(k, self.key), linear(v, self.value), linear(g, self.gate), decay


def _load_layer(reader: RwkvReader[Array], index: int) -> RwkvLayer[Array]:
    att, ffn = f"blocks.{index}.att", f"blocks.{index}.ffn"
    projections = _Projections(
        receptance=reader.matrix(f"{att}.receptance"),
        key=reader.matrix(f"{att}.key"),
        value=reader.matrix(f"{att}.value"),
        gate=reader.matrix(f"{att}.gate"),
        decay_down=reader.low_rank(f"{att}.time_decay_w1"),
        decay_up=reader.low_rank(f"{att}.time_decay_w2"),
        mix_down=reader.low_rank(f"{att}.time_maa_w1"),
        mix_ups=[
            Linear(matrix=reader.low_rank(f"{att}.time_maa_w2", at), bias=reader.ops.array(bias))
            for at, bias in enumerate(reader.vectors(f"{att}.time_maa_", *"wkvrg"))
        ],
    )
    mix = reader.vectors(f"{att}.time_maa_", "x")
    return RwkvLayer(
        time_mix=reader.time_mix(
            index,
            projections=projections,
            mixes=torch.cat([torch.zeros_like(mix), torch.ones_like(mix), mix]),  # the token, the one before, their mix
            wkv_vectors=reader.vectors(f"{att}.", "ln_x.weight", "ln_x.bias", "time_decay", "time_first"),
        ),
        channel_mix=reader.channel_mix(index, mixes=reader.vectors(f"{ffn}.time_maa_", *"kr"), gated=True),
    )


RWKV6: Final = RwkvVersion(load_layer=_load_layer, folds_input_norm=True)
