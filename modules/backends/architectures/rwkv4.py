"""RWKV-4: a fixed token shift and decay, and no heads."""

from typing import Final, Generic, NamedTuple

from modules.backends.architectures.layers.rwkv_mixes import RwkvLayer, RwkvReader
from modules.backends.architectures.rwkv import RwkvVersion
from modules.kernels.ops import Matmul, Ops
from modules.kernels.plans import Array


class _Projections(NamedTuple, Generic[Array]):
    receptance: Matmul[Array]
    key: Matmul[Array]
    value: Matmul[Array]

    def forward(self, ops: Ops[Array], shifted: Array, first_values: Array | None) -> tuple[Array, ...]:
        linear = ops.linear
        return linear(shifted[0], self.receptance), linear(shifted[1], self.key), linear(shifted[2], self.value)


def _load_layer(reader: RwkvReader[Array], index: int) -> RwkvLayer[Array]:
    att, ffn = f"blocks.{index}.att", f"blocks.{index}.ffn"
    projections = _Projections(
        receptance=reader.matrix(f"{att}.receptance"),
        key=reader.matrix(f"{att}.key"),
        value=reader.matrix(f"{att}.value"),
    )
    # Its mixes are the weight of the current token, and the kernels take that of the previous one.
    return RwkvLayer(
        time_mix=reader.time_mix(
            index,
            projections=projections,
            mixes=1 - reader.vectors(f"{att}.time_mix_", *"rkv"),
            wkv_vectors=reader.vectors(f"{att}.time_", "decay", "first"),
        ),
        channel_mix=reader.channel_mix(index, mixes=1 - reader.vectors(f"{ffn}.time_mix_", *"kr"), gated=True),
    )


RWKV4: Final = RwkvVersion(load_layer=_load_layer, folds_input_norm=True)
