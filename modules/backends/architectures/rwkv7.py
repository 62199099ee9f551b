"""RWKV-7: a delta rule with an in-context learning rate, and a value residual from the first layer."""

from typing import Final, Generic, NamedTuple

from modules.backends.architectures.layers.rwkv_mixes import RwkvLayer, RwkvReader
from modules.backends.architectures.rwkv import RwkvVersion
from modules.kernels.ops import Matmul, Ops
from modules.kernels.plans import Array


class _LowRank(NamedTuple, Generic[Array]):
    down: Matmul[Array]
    up: Matmul[Array]
    bias: Array | None


class _Projections(NamedTuple, Generic[Array]):
    receptance: Matmul[Array]
    key: Matmul[Array]
    value: Matmul[Array]
    value_residual: _LowRank[Array] | None
    gate: _LowRank[Array]
    decay: _LowRank[Array]
    rate: _LowRank[Array]

    def forward(self, ops: Ops[Array], shifted: Array, first_values: Array | None) -> tuple[Array, ...]:
        linear, sigmoid, (r, k, v, residual, g, w, a) = ops.linear, ops.sigmoid, self
        receptance, key, value = linear(shifted[0], r), linear(shifted[1], k), linear(shifted[2], v)
        if residual and first_values is not None:
            share = sigmoid(linear(linear(shifted[2], residual.down), residual.up, residual.bias))
            value = ops.lerp(value, first_values, share)
        gate = linear(sigmoid(linear(shifted[3], g.down)), g.up)
        decay = sigmoid(linear(ops.tanh(linear(shifted[4], w.down)), w.up, w.bias))
        rate = sigmoid(linear(linear(shifted[5], a.down), a.up, a.bias))
        return receptance, key, value, gate, decay, rate


def _load_low_rank(reader: RwkvReader[Array], name: str, bias: bool = True) -> _LowRank[Array]:
    return _LowRank(
        down=reader.low_rank(f"{name}1"),
        up=reader.low_rank(f"{name}2"),
        bias=reader.ops.array(reader.vectors(name, "0")[0]) if bias else None,
    )


def _load_layer(reader: RwkvReader[Array], index: int) -> RwkvLayer[Array]:
    att, ffn = f"blocks.{index}.att", f"blocks.{index}.ffn"
    projections = _Projections(
        receptance=reader.matrix(f"{att}.receptance"),
        key=reader.matrix(f"{att}.key"),
        value=reader.matrix(f"{att}.value"),
        value_residual=_load_low_rank(reader, f"{att}.v") if index else None,
        gate=_load_low_rank(reader, f"{att}.g", bias=False),
        decay=_load_low_rank(reader, f"{att}.w"),
        rate=_load_low_rank(reader, f"{att}.a"),
    )
    return RwkvLayer(
        time_mix=reader.time_mix(
            index,
            projections=projections,
            mixes=reader.vectors(f"{att}.x_", *"rkvgwa"),
            wkv_vectors=reader.vectors(f"{att}.", "ln_x.weight", "ln_x.bias", "k_k", "k_a", "r_k"),
        ),
        channel_mix=reader.channel_mix(index, mixes=reader.vectors(f"{ffn}.x_", "k"), gated=False),
    )


RWKV7: Final = RwkvVersion(load_layer=_load_layer, folds_input_norm=False)
