"""Qwen 3.5, dense and with experts: Gated DeltaNet in most layers, and gated attention in the rest."""

from typing import Final, Generic, NamedTuple

import numpy as np

from modules.backends.architectures.family import Family
from modules.backends.architectures.layers.attention import load_attention, qkv_projections
from modules.backends.architectures.layers.delta_net import load_delta_net
from modules.backends.architectures.layers.experts import MixtureOfExperts, load_experts
from modules.backends.architectures.layers.mlp import GatedMlp, load_mlp
from modules.backends.architectures.layers.reader import LayerReader, Projection
from modules.backends.architectures.layers.rope import head_size
from modules.backends.architectures.layers.sublayer import (
    Block,
    DecoderLayer,
    Pass,
    pre_norm_layer,
)
from modules.kernels.ops import Matmul
from modules.kernels.plans import Array
from modules.weights.layer_sizes import expert_sizes


class _WithSharedExpert(NamedTuple, Generic[Array]):
    """A mixture of experts, and a gated MLP that every token goes to."""

    mixture: MixtureOfExperts[Array]
    shared: GatedMlp[Array]
    gate: Matmul[Array]
    out: None = None

    def forward(self, context: Pass[Array], rows: Array) -> Array:
        ops = context.ops
        shared = ops.linear(self.shared.forward(context, rows), *self.shared.out)
        return ops.add(self.mixture.forward(context, rows), ops.sigmoid_gate(shared, ops.linear(rows, self.gate)))


def _load_attention(reader: LayerReader[Array]) -> Block[Array]:
    queries, keys, values = qkv_projections(reader.config)
    rows = np.arange(2 * queries.rows).reshape(-1, 2, head_size(reader.config))  # each head's query, then its gate
    queries, gate = (Projection(queries.name, rows.size, rows[:, half].ravel()) for half in range(2))
    bias = reader.config.attention_bias
    return load_attention(reader, projections=[queries, keys, values], bias=bias, qk_norm=True, gate=gate)


def _load_layer(reader: LayerReader[Array]) -> DecoderLayer[Array]:
    config = reader.config
    mixer = load_delta_net(reader) if reader.layer_type == "linear_attention" else _load_attention(reader)
    if not expert_sizes(config).number:
        return pre_norm_layer(reader, mixer, load_mlp(reader))
    experts = _WithSharedExpert(
        mixture=load_experts(reader),
        shared=load_mlp(reader, name="mlp.shared_expert", inner=config.shared_expert_intermediate_size),
        gate=reader.ops.matrix([reader.read("mlp.shared_expert_gate.weight", (1, config.hidden_size))]),
    )
    return pre_norm_layer(reader, mixer, experts)


QWEN3_5: Final = Family(
    name="Qwen 3.5",
    load_layer=_load_layer,
    config_keys=tuple(
        """full_attention_interval linear_conv_kernel_dim linear_key_head_dim linear_num_key_heads
        linear_num_value_heads linear_value_head_dim shared_expert_intermediate_size""".split()  # noqa: SIM905
    ),
    norm_offset=1,
    has_partial_rope=True,
    has_mtp=True,
)
QWEN3_5_MOE: Final = QWEN3_5._replace(name="Qwen 3.5 MoE")
