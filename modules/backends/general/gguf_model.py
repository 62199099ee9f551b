"""A GGUF file as a transformers model on a CPU, with its blocks kept packed."""

import re
from dataclasses import fields
from typing import Any, Final

import numpy as np
import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM
from transformers.modeling_gguf_pytorch_utils import TENSOR_PROCESSORS, TensorProcessor, get_gguf_hf_weights_map

from modules.backends.architectures.layers.experts import read_projection
from modules.backends.architectures.layers.reader import LayerReader
from modules.backends.architectures.layers.rope import load_rope
from modules.backends.general.packed import PackedWeight, expert_activation, set_experts, set_weight, use_kernels
from modules.backends.packer import Packer
from modules.errors import ModelError
from modules.kernels.formats.blocks import Blocks, Part, dense, take_rows
from modules.kernels.plans import HostArray
from modules.weights.checkpoint import HEAD, Checkpoint
from modules.weights.gguf import support
from modules.weights.gguf.checkpoint import GgufCheckpoint, as_part
from modules.weights.gguf.config import GgufConfig, read_config
from modules.weights.gguf.file import GgufFile
from modules.weights.gguf.hyperparameters import Hyperparameters

_STACKED: Final = re.compile(r"blk\.(\d+)\.ffn_(gate|up|down)_exps\.weight")
_ROUTER: Final = re.compile(r"(block_sparse_moe\.router|router\.proj)\.weight$")
_TILED: Final = re.compile(r"(.*linear_attn\.)(in_proj_\w+|conv1d|A_log|dt_bias)(\.weight|)")


class _Converted(Checkpoint):
    """A file's tensors by transformers' names and conversions. One that only moves whole rows leaves blocks packed."""

    def __init__(self, file: GgufFile, model: Any) -> None:
        self._file, self.config, kind = file, model.config, Hyperparameters(file).architecture
        self._processor = TENSOR_PROCESSORS.get(kind, TensorProcessor)(config=model.config.to_dict())
        known = get_gguf_hf_weights_map(model, self._processor)
        self._names = {known[stored]: stored for stored in file.tensors if stored in known and "_exps" not in stored}
        for match in filter(None, map(_STACKED.fullmatch, file.tensors)):
            self._names[f"model.layers.{match[1]}.mlp.experts.{match[2]}_proj.weight"] = match[0]
        self.shapes = {name: file.tensors[stored].shape for name, stored in self._names.items()}

    def _read(self, name: str) -> Part:
        stored, shape = self._names[name], self.shapes[name]
        part = as_part(self._file, stored, self._file.read(stored))
        if _STACKED.fullmatch(stored):
            return part if isinstance(part, Blocks) else part.view(shape)
        if len(shape) == 2:
            numbered = np.broadcast_to(np.arange(shape[0], dtype=np.float32)[:, None], shape)
            moved = self._convert(stored, numbered)
            if moved.shape == shape and np.array_equal(np.sort(moved[:, -1]), numbered[:, 0]):
                return take_rows(part, moved[:, 0].astype(np.int64))
        return torch.tensor(self._convert(stored, dense(part).float().reshape(shape).numpy()))

    def _convert(self, stored: str, weights: HostArray) -> HostArray:
        converted: HostArray = self._processor.process(weights=weights, name=stored).weights
        return converted


class _Untiled(GgufCheckpoint):
    """Our own reading of a file, with linear attention's projections apart, and each key head's values together."""

    def read(self, name: str, shape: Any = None) -> Part:
        if not (match := _TILED.fullmatch(name)):
            return super().read(_ROUTER.sub("mlp.gate.weight", name), shape)
        config, (prefix, own, suffix) = self.config, match.groups()
        heads, keys = config.linear_num_value_heads, 2 * config.linear_num_key_heads * config.linear_key_head_dim
        values = self.tiled_order(config.linear_value_head_dim if own in ("in_proj_qkv", "in_proj_z", "conv1d") else 1)
        rows = np.concatenate([np.arange(keys), keys + values]) if own in ("in_proj_qkv", "conv1d") else values
        if name not in self and suffix:
            is_wide = own in ("in_proj_qkv", "in_proj_z")
            name = f"{prefix}in_proj_{'qkv_z' if is_wide else 'b_a'}{suffix}"
            rows = rows + {"in_proj_z": keys + len(values), "in_proj_a": heads}.get(own, 0)
        return take_rows(super().read(name), rows)

    def tiled_order(self, size: int) -> HostArray:
        """Return where the file has each row of transformers' value heads, which have this many each."""
        heads, key_heads = self.config.linear_num_value_heads, self.config.linear_num_key_heads
        return np.arange(heads * size).reshape(-1, key_heads, size).swapaxes(0, 1).ravel()


def gguf_config(file: GgufFile, is_packed: bool) -> Any:
    """Return transformers' config of a file. Its own reader knows few architectures, and misses some of their keys."""
    if is_packed and support.has_own_names(file):
        return _as_transformers(read_config(file))
    try:
        return AutoConfig.from_pretrained(file.path.parent, gguf_file=file.path.name, trust_remote_code=False)
    except ValueError as error:
        cause = str(error).rstrip(".")
        raise ModelError(f"transformers cannot read it ({cause}). llama.cpp's llama-server may run it.") from error


def _as_transformers(config: GgufConfig) -> Any:
    """Return the same config in transformers' class. Its RoPE is only a place for `_set_ropes` to fill."""
    layers, kind = config.per_layer_config[: config.num_hidden_layers], CONFIG_MAPPING[config.model_type]
    values: dict[str, Any] = vars(layers[0]) | {
        "layer_types": config.layer_types[: len(layers)],
        "num_experts": config.num_local_experts or None,
        "top_k_experts": config.num_experts_per_tok or None,
        "enable_moe_block": bool(config.num_local_experts),
        "vocab_size_per_layer_input": config.vocab_size,
        "use_double_wide_mlp": layers[0].intermediate_size < layers[-1].intermediate_size,
        "attention_k_eq_v": any(own.attention_k_eq_v for own in layers[: len(layers) - config.num_kv_shared_layers]),
        "query_pre_attn_scalar": int(config.query_pre_attn_scalar),
        "attn_logit_softcapping": float(config.attn_logit_softcapping) or None,
        "final_logit_softcapping": float(config.final_logit_softcapping) or None,
        "rope_parameters": None,
        "mlp_only_layers": None,
    }
    stated = {field.name: values[field.name] for field in fields(kind) if values.get(field.name) is not None}
    if config.model_type == "gemma4_text":
        sizes = ("head_dim", "num_key_value_heads")
        full = (at for at, own in enumerate(stated["layer_types"]) if own == "full_attention")
        stated["per_layer_config"] = {at: {key: getattr(layers[at], key) for key in sizes} for at in full}
    if config.rotary_size < config.head_dim:
        stated["partial_rotary_factor"] = config.rotary_size / config.head_dim
    return kind(**stated | {"head_dim": layers[0].head_dim, "pad_token_id": None})


def _set_ropes(rotary: Any, config: GgufConfig) -> None:
    for own, layer_type in zip(config.per_layer_config, config.layer_types, strict=True):
        rope, prefix = load_rope(own, layer_type), f"{layer_type}_" if hasattr(rotary, f"{layer_type}_inv_freq") else ""
        getattr(rotary, f"{prefix}inv_freq").copy_(torch.from_numpy(rope.inverse_frequencies))
        setattr(rotary, f"{prefix}attention_scaling", rope.scale)


def load_packed(file: GgufFile, config: Any, packer: Packer[HostArray]) -> Any:
    """Return the model, of which no quantised matrix was ever unpacked."""
    with init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    checkpoint = _Untiled(file) if support.has_own_names(file) else _Converted(file, model)
    for path, module in list(model.named_modules()):
        if expert_activation(module):
            count, width, inner = module.down_proj.shape
            reader = LayerReader(checkpoint, packer, config, prefix=".".join(path.split(".")[:3]))
            shapes = enumerate([(inner, width), (inner, width), (width, inner)])
            set_experts(
                module,
                packer.ops,
                [packer.ops.matrix(read_projection(reader, at, count, *shape)) for at, shape in shapes],
            )
        if isinstance(checkpoint, _Untiled) and path.endswith("linear_attn.out_proj"):
            _reorder_inputs(model, path, np.argsort(checkpoint.tiled_order(config.linear_value_head_dim)))
    for name, weight in model.state_dict().items():
        path, _, own = name.rpartition(".")
        module, stored = model.get_submodule(path), name.replace("out_proj.1.", "out_proj.")
        if name == HEAD and name not in checkpoint:
            set_weight(module, own, model.get_input_embeddings().weight)
        elif isinstance(module, nn.Linear | nn.Embedding) and weight.ndim == 2:
            part = checkpoint.read(stored)
            part = part if isinstance(part, Blocks) else part.reshape(weight.shape)
            set_weight(module, own, PackedWeight(packer.ops, [packer.ops.matrix([part])]))  # type: ignore[list-item]
        elif weight.is_meta or name in checkpoint:
            values = dense(checkpoint.read(stored)).float().reshape(weight.shape)
            setattr(module, own, nn.Parameter(values, requires_grad=False) if weight.is_meta else values)
    if isinstance(checkpoint, _Untiled):
        _set_ropes(model.model.rotary_emb, checkpoint.config)
    use_kernels(model, packer.ops)
    return model


class _Reorder(nn.Module):
    def __init__(self, order: HostArray) -> None:
        super().__init__()
        self._order = torch.from_numpy(order)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.index_select(-1, self._order)


def _reorder_inputs(model: Any, path: str, order: HostArray) -> None:
    """Give a linear layer its inputs in the file's order, because columns cannot move between blocks."""
    model.set_submodule(path, nn.Sequential(_Reorder(order), model.get_submodule(path)))
