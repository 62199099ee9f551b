"""Recognise an RWKV checkpoint by its keys, and refuse what the `rwkv` package would silently get wrong."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final
from zipfile import is_zipfile

import torch

from modules.errors import ModelError
from modules.weights.checkpoint import Checkpoint


def _names(prefix: str, names: str) -> frozenset[str]:
    return frozenset(prefix + name for name in names.split())


_OUTER: Final = _names("", "emb.weight head.weight ln_out.weight ln_out.bias blocks.0.ln0.weight blocks.0.ln0.bias")
_COMMON: Final = _names("", "ln1.weight ln1.bias ln2.weight ln2.bias ffn.key.weight ffn.value.weight") | _names(
    "att.", "key.weight value.weight receptance.weight output.weight"
)
_GROUP_NORM: Final = _names("att.ln_x.", "weight bias")
_BEFORE_7: Final = _COMMON | _names("", "att.time_decay att.time_first ffn.receptance.weight")
_V4: Final = _BEFORE_7 | _names("att.time_mix_", "k v r") | _names("ffn.time_mix_", "k r")
_V5_GATED: Final = _V4 | _GROUP_NORM | _names("att.", "gate.weight time_mix_g")
_V6_MIXES: Final = _names("att.time_maa_", "x w k v r g w1 w2") | _names("ffn.time_maa_", "k r")
_V7_MIXES: Final = _names("att.x_", "r w k v a g") | {"ffn.x_k"}
_V7: Final = _COMMON | _GROUP_NORM | _V7_MIXES | _names("att.", "w0 w1 w2 a0 a1 a2 v0 v1 v2 g1 g2 k_k k_a r_k")
_LAYER_KEYS: Final = {
    "4": _V4,
    "5": _V4 | _GROUP_NORM,
    "5.1": _V5_GATED,
    "5.2": _V5_GATED,
    "6": _BEFORE_7 | _GROUP_NORM | _V6_MIXES | _names("att.", "gate.weight time_decay_w1 time_decay_w2"),
    "7": _V7,
    "7a": _V7 | _names("ffn.", "s_emb.weight s_emb_x.weight s0 s1 s2"),
}
_UNUSED_IN_FIRST_LAYER: Final = _names("blocks.0.att.", "v0 v1 v2")
_MAPPED_BYTES: Final = 200e6


@dataclass(frozen=True)
class RwkvConfig:
    """What the keys and shapes of an RWKV file say about its model."""

    path: Path
    version: str
    vocabulary_size: int
    width: int
    layers: int
    heads: int
    """0 in RWKV-4."""
    count: int
    """The number of weights."""
    dtype: torch.dtype
    initial_states: dict[int, torch.Tensor]
    """By layer, from state tuning: merged into the checkpoint, or in a file of its own."""
    halves_every: int = 0
    """After how many layers the residual stream is halved, because a converter has scaled the weights for that."""


class RwkvCheckpoint(Checkpoint):
    """A `.pth` file's tensors. The file is mapped afresh now and then, so that what was read leaves memory."""

    config: RwkvConfig

    def __init__(self, config: RwkvConfig) -> None:
        self.config, self.dtype = config, config.dtype
        self._bytes_read, self._tensors = 0, read_tensors(config.path)
        self._names = {name.replace("time_faaaa", "time_first"): name for name in self._tensors}
        self.shapes = {name: tuple(self._tensors[stored].shape) for name, stored in self._names.items()}

    def _read(self, name: str) -> torch.Tensor:
        if self._bytes_read > _MAPPED_BYTES and is_zipfile(self.config.path):
            self._bytes_read, self._tensors = 0, read_tensors(self.config.path)
        tensor: torch.Tensor = self._tensors[self._names[name]]
        self._bytes_read += tensor.nbytes
        return tensor.detach()


def read_tensors(path: Path) -> dict[str, Any]:
    try:
        weights = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zipfile(path))
    except (OSError, IndexError, KeyError) as error:  # what torch's readers raise in the middle of garbage
        raise ModelError("the file is unreadable, damaged or incomplete.") from error
    if not isinstance(weights, dict):
        raise ModelError("it does not hold named weights.")
    return weights


def inspect_checkpoint(path: Path, state_file: str | os.PathLike[str] | None = None) -> RwkvConfig:
    weights = read_tensors(path)
    if "_strategy" in weights:
        raise ModelError("it was converted for one strategy by the rwkv package. Use the original file.")
    if "emb.weight" not in weights or "blocks.0.att.key.weight" not in weights:
        raise ModelError("it is not an RWKV model: it has no emb.weight or blocks.0.att.key.weight.")
    version = _version(weights)
    states = {} if version == "4" else _tuned_states(weights)
    keys = {key.replace("time_faaaa", "time_first") for key in weights}
    keys -= {f"blocks.{layer}.att.time_state" for layer in states}
    layers = len({key.split(".")[1] for key in keys if key.startswith("blocks.")})
    expected = _OUTER | {f"blocks.{layer}.{name}" for layer in range(layers) for name in _LAYER_KEYS[version]}
    if unknown := keys - expected:
        raise ModelError(f"it has weights that RWKV-{version} does not use, such as {min(unknown)}.")
    if missing := expected - keys - _UNUSED_IN_FIRST_LAYER:
        raise ModelError(f"it lacks weights that RWKV-{version} needs, such as {min(missing)}.")
    (vocabulary_size, width), dtype = weights["emb.weight"].shape, weights["emb.weight"].dtype
    per_head = (f"blocks.0.att.{name}" for name in ("r_k", "time_faaaa", "time_first"))
    heads = 0 if version == "4" else next(len(weights[key]) for key in per_head if key in weights)
    if state_file:
        states = _read_state_file(Path(state_file).expanduser(), len(weights["blocks.0.att.key.weight"]), layers, heads)
    count = sum(tensor.numel() for tensor in weights.values())
    return RwkvConfig(
        path=path,
        version=version,
        vocabulary_size=vocabulary_size,
        width=width,
        layers=layers,
        heads=heads,
        count=count,
        dtype=dtype,
        initial_states=states,
    )


def _tuned_states(weights: dict[str, Any]) -> dict[int, torch.Tensor]:
    matches = (re.fullmatch(r"blocks\.(\d+)\.att\.time_state", key) for key in weights)
    return {int(match[1]): weights[match[0]].float() for match in matches if match}


def _read_state_file(path: Path, width: int, layers: int, heads: int) -> dict[int, torch.Tensor]:
    if not heads:
        raise ModelError("RWKV-4 has no state tuning.")
    if not path.is_file():
        raise ModelError(f"there is no state file {path}.")
    try:
        states = _tuned_states(read_tensors(path))
    except Exception as error:
        raise ModelError(f"the state file {path.name} is not a plain file of tensors.") from error
    size = width // heads
    if {layer: state.shape for layer, state in states.items()} != dict.fromkeys(range(layers), (heads, size, size)):
        raise ModelError(f"{path.name} is not a state for this model, which has {layers} layers of {heads} heads.")
    return states


def _version(weights: dict[str, Any]) -> str:
    if "blocks.0.att.r_k" in weights:
        return "7a" if "blocks.0.ffn.s_emb.weight" in weights else "7"
    if "blocks.0.att.time_maa_x" in weights:
        return "6"
    if "blocks.0.att.gate.weight" in weights:
        decay = weights.get("blocks.0.att.time_decay")
        return "5.2" if decay is not None and decay.ndim > 1 and decay.shape[1] > 1 else "5.1"
    return "5" if "blocks.0.att.ln_x.weight" in weights else "4"
