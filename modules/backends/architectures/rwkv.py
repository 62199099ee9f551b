"""The forwards of RWKV 4, 6 and 7, written once over the op set."""

from collections.abc import Mapping, Sequence
from typing import Any, Final

import torch

from modules.backends.architectures.network import Network
from modules.backends.packer import Packer
from modules.kernels.ops import Batch, Run
from modules.kernels.plans import plan_runs
from modules.weights.rwkv_checkpoint import RwkvCheckpoint, Tensors

VERSIONS: Final = ("4", "6", "7")
_EPSILON: Final = 1e-5

_Layer = Mapping[str, Any]


class Rwkv(Network):
    def __init__(self, checkpoint: RwkvCheckpoint, packer: Packer) -> None:
        self.name, self.ops, self._version = f"RWKV-{checkpoint.version}", packer.ops, checkpoint.version
        reader = _Reader(Tensors(checkpoint.path), packer, checkpoint.width)
        # Before version 7, the rwkv package rounds the normalised embedding to the checkpoint's type.
        self._norm_in = reader.norm("blocks.0.ln0") if self._version == "7" else None
        self._embedding = reader.embedding(normalised=self._norm_in is None)
        self._norm_out, self._head = reader.norm("ln_out"), reader.matrix("head", delicate=True)
        self._heads, self.vocabulary_size = checkpoint.heads, checkpoint.vocabulary_size
        self._layers = [self._load_layer(reader, index) for index in range(checkpoint.layers)]
        width = checkpoint.width
        self.initial = torch.zeros(checkpoint.layers, width * (2 + (width // self._heads if self._heads else 3)))
        """The state before any token."""
        for layer, state in checkpoint.initial_states.items():
            self.initial[layer, 2 * width :] = state.mT.flatten()

    def plan(self, places: Sequence[Run]) -> Any:
        return plan_runs(places)

    def forward(self, batch: Batch, pool: Any) -> Any:
        ops, first_values, (tokens, wanted, plan) = self.ops, None, batch
        x = ops.embed(self._embedding, tokens)
        if self._norm_in is not None:
            x = ops.layer_norm(x, self._norm_in, _EPSILON)
        for index, layer in enumerate(self._layers):
            shifted = ops.shift(ops.layer_norm(x, layer["ln1"], _EPSILON), layer["att.shares"], pool, index, 0, plan)
            if self._version == "7":
                rows = self._rows_7(layer, shifted, first_values)
                first_values = rows[2] if first_values is None else first_values
            else:
                rows = (self._rows_6 if self._heads else self._projections)(layer, shifted)
            ops.linear(ops.recur(rows, layer["vectors"], self._heads, pool, index, plan), layer["output"], onto=x)
            shifted = ops.shift(ops.layer_norm(x, layer["ln2"], _EPSILON), layer["ffn.shares"], pool, index, 1, plan)
            fed = ops.squared_relu_linear(ops.linear(shifted[0], layer["ffn.key"]), layer["ffn.value"])
            x += fed if self._version == "7" else fed * ops.sigmoid(ops.linear(shifted[1], layer["ffn.receptance"]))
        return ops.linear(ops.layer_norm(x[wanted], self._norm_out, _EPSILON), self._head)

    def _projections(self, layer: _Layer, shifted: Any) -> tuple[Any, ...]:
        return tuple(self.ops.linear(shifted[index], matrix) for index, matrix in enumerate(layer["projections"]))

    def _rows_6(self, layer: _Layer, shifted: Any) -> tuple[Any, ...]:
        """Each token chooses how far its five inputs are shifted."""
        ops, (x, before, chooser) = self.ops, shifted
        choices, step = ops.tanh(ops.linear(chooser, layer["choose"])), before - x
        rank = choices.shape[1] // 5
        decay, key, value, receptance, gate = (
            x + step * ops.linear(choices[:, index * rank : (index + 1) * rank], *share)
            for index, share in enumerate(layer["shares"])
        )
        decay = ops.linear(ops.tanh(ops.linear(decay, layer["w1"])), layer["w2"])
        return *self._projections(layer, (receptance, key, value, gate)), decay

    def _rows_7(self, layer: _Layer, shifted: Any, first_values: Any) -> tuple[Any, ...]:
        linear, sigmoid = self.ops.linear, self.ops.sigmoid
        receptance, key, value = self._projections(layer, shifted)
        if first_values is not None:
            value += (first_values - value) * sigmoid(linear(linear(shifted[2], layer["v1"]), layer["v2"], layer["v0"]))
        gate = linear(sigmoid(linear(shifted[3], layer["g1"])), layer["g2"])
        decay = sigmoid(linear(self.ops.tanh(linear(shifted[4], layer["w1"])), layer["w2"], layer["w0"]))
        rate = sigmoid(linear(linear(shifted[5], layer["a1"]), layer["a2"], layer["a0"]))
        return receptance, key, value, gate, decay, rate

    def _load_layer(self, reader: "_Reader", index: int) -> _Layer:
        att, ffn, version = f"blocks.{index}.att", f"blocks.{index}.ffn", self._version
        projected = ("receptance", "key", "value", "gate")[: 4 if version == "6" else 3]
        layer = {name: reader.norm(f"blocks.{index}.{name}") for name in ("ln1", "ln2")}
        layer |= {"projections": [reader.matrix(f"{att}.{name}") for name in projected]}
        layer |= {"output": reader.matrix(f"{att}.output"), "ffn.key": reader.matrix(f"{ffn}.key")}
        layer |= {"ffn.value": reader.sparse_matrix(f"{ffn}.value")}
        if version != "7":
            layer["ffn.receptance"] = reader.matrix(f"{ffn}.receptance")
        if version == "4":  # it stores the token's own share
            shares = (1 - reader.vectors(f"{att}.time_mix_", *"rkv"), 1 - reader.vectors(f"{ffn}.time_mix_", *"kr"))
            vectors = reader.vectors(f"{att}.time_", "decay", "first")
        elif version == "6":
            chooser = reader.vectors(f"{att}.time_maa_", "x")
            shares = (torch.cat([chooser * 0, chooser * 0 + 1, chooser]), reader.vectors(f"{ffn}.time_maa_", *"kr"))
            vectors = reader.vectors(f"{att}.", "ln_x.weight", "ln_x.bias", "time_decay", "time_first")
            layer |= {f"w{half}": reader.low_rank(f"{att}.time_decay_w{half}") for half in "12"}
            bases = map(self.ops.array, reader.vectors(f"{att}.time_maa_", *"wkvrg"))
            layer["shares"] = [(reader.low_rank(f"{att}.time_maa_w2", at), base) for at, base in enumerate(bases)]
            layer["choose"] = reader.low_rank(f"{att}.time_maa_w1")
        else:
            shares = (reader.vectors(f"{att}.x_", *"rkvgwa"), reader.vectors(f"{ffn}.x_", "k"))
            vectors = reader.vectors(f"{att}.", "ln_x.weight", "ln_x.bias", "k_k", "k_a", "r_k")
            names = "wav" if index else "wa"
            layer |= {name + half: reader.low_rank(f"{att}.{name}{half}") for name in f"{names}g" for half in "12"}
            layer |= {f"{name}0": self.ops.array(reader.vectors(f"{att}.{name}", "0")[0]) for name in names}
        arrays = {"att.shares": shares[0], "ffn.shares": shares[1], "vectors": vectors}
        return layer | {name: self.ops.array(tensor) for name, tensor in arrays.items()}


class _Reader:
    def __init__(self, tensors: Tensors, packer: Packer, width: int) -> None:
        self._tensors, self._packer, self._width = tensors, packer, width

    def vectors(self, prefix: str, *names: str) -> torch.Tensor:
        return torch.stack([self._tensors[prefix + name].float().reshape(self._width) for name in names])

    def norm(self, name: str) -> Any:
        return self._packer.ops.array(self.vectors(f"{name}.", "weight", "bias"))

    def matrix(self, name: str, delicate: bool = False) -> Any:
        return self._packer.matrix(name, lambda: [self._tensors[f"{name}.weight"]], delicate)

    def embedding(self, normalised: bool) -> Any:
        def read() -> list[torch.Tensor]:
            table, weight, bias = map(
                self._tensors.__getitem__, ("emb.weight", "blocks.0.ln0.weight", "blocks.0.ln0.bias")
            )
            return [torch.nn.functional.layer_norm(table, (self._width,), weight, bias) if normalised else table]

        return self._packer.matrix("emb", read, delicate=True)

    def sparse_matrix(self, name: str) -> Any:
        return (
            self.matrix(name) if self._packer.bits else self._packer.ops.sparse_matrix(self._tensors[f"{name}.weight"])
        )

    def low_rank(self, name: str, *index: int) -> Any:
        """These are small, and are stored transposed."""
        return self._packer.ops.matrix([self._tensors[name][index].T])
