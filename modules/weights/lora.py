"""Add LoRA adapters to a model's weights as they load, as PEFT's `merge_and_unload` does. So they cost no speed."""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

import torch
from safetensors.torch import load_file

from modules.errors import ModelError
from modules.weights.checkpoint import EMBEDDING, HEAD, Checkpoint, Rename, RowReader
from modules.weights.checkpoints.adapters import Adapter

_KEY: Final = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)(?:\.base_layer)?\."
    r"(?P<part>lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector|weight|bias)"
)
_PAIRS: Final = (("lora_A.weight", "lora_B.weight"), ("lora_embedding_A", "lora_embedding_B"))


@dataclass(frozen=True)
class _Change:
    """What one adapter does to one tensor."""

    adapter: Adapter
    shape: tuple[int, ...]
    apply: Callable[[torch.Tensor], torch.Tensor]


class Merger:
    """Adds adapters to tensors by name. `transposed` are the layers that store their inputs as rows, as GPT-2's do."""

    def __init__(self, adapters: Sequence[Adapter], transposed: Container[str] = (), rename: Rename = str) -> None:
        self._changes: dict[str, list[_Change]] = defaultdict(list)
        for adapter in adapters:
            for module, parts in _read_modules(adapter).items():
                for name, change in _changes_to(module, parts, adapter, module in transposed):
                    if own := rename(name):
                        self._changes[own].append(change)

    def __contains__(self, name: str) -> bool:
        return name in self._changes

    def require_fit(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        for name, changes in self._changes.items():
            for change in changes:
                if name not in shapes:
                    raise _misfit(change.adapter, f"this model has no {name}")
                if change.shape != shapes[name]:
                    raise _misfit(change.adapter, f"its {name} is {change.shape}, and this model's is {shapes[name]}")

    def merged(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Return a tensor with its adapters added in float32, and rounded once to its own type."""
        if name not in self:
            return tensor
        result = tensor.to("cpu", torch.float32)
        for change in self._changes[name]:
            result = change.apply(result)
        return result.to(tensor).contiguous()


class AdaptedCheckpoint(Checkpoint):
    """A checkpoint with LoRA adapters added to its tensors, for a tuned forward."""

    def __init__(self, stored: Checkpoint, adapters: Sequence[Adapter], rename: Rename = str) -> None:
        self._stored, self.config, self.dtype = stored, stored.config, stored.dtype
        self._lora = Merger(adapters, rename=rename)
        # An adapter changes the embedding and the head separately, even where they are stored as one.
        unties = self.config.tie_word_embeddings and (HEAD in self._lora or EMBEDDING in self._lora)
        self.shapes = {HEAD: stored.shapes[EMBEDDING], **stored.shapes} if unties else stored.shapes
        self._lora.require_fit(self.shapes)

    def _read(self, name: str) -> torch.Tensor:
        return self._lora.merged(name, self._stored.read_dense(name if name in self._stored else EMBEDDING))

    def _row_reader(self, name: str) -> RowReader:
        return super()._row_reader(name) if name in self._lora else self._stored.row_reader(name, self.shapes[name])


def merge_lora(network: Any, adapters: Sequence[Adapter]) -> Any:
    """Add adapters to a transformers model. Tensors are replaced, so of two tied ones only the adapted one changes."""
    if not adapters:
        return network
    parameters = dict(network.named_parameters(remove_duplicate=False))
    if hasattr(network.config, "quantization_config") or any(each.is_meta for each in parameters.values()):
        raise ModelError("a LoRA adapter cannot be added to weights that come quantised, or that are offloaded.")
    merger = Merger(adapters, {name for name, layer in network.named_modules() if type(layer).__name__ == "Conv1D"})
    merger.require_fit({name: tuple(each.shape) for name, each in parameters.items()})
    for name in [name for name in parameters if name in merger]:
        module, _, part = name.rpartition(".")
        merged = torch.nn.Parameter(merger.merged(name, parameters.pop(name)), requires_grad=False)
        setattr(network.get_submodule(module), part, merged)
    return network


def _read_modules(adapter: Adapter) -> dict[str, dict[str, torch.Tensor]]:
    path = adapter.files[1]
    tensors = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    if not isinstance(tensors, dict) or not tensors:
        raise ModelError(f"the adapter {adapter.name} holds no weights.")
    modules: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if not (match := _KEY.fullmatch(key)) or not isinstance(tensor, torch.Tensor):
            raise ModelError(f"the adapter {adapter.name} holds {key}, which is no part of a LoRA.")
        modules[match["module"]][match["part"]] = tensor
    return modules


def _changes_to(
    module: str, parts: dict[str, torch.Tensor], adapter: Adapter, transposed: bool
) -> list[tuple[str, _Change]]:
    """Return one module's changes. Whole tensors come first, as the low-rank part was trained on top of them."""
    changes = [(f"{module}.{name}", _replacing(parts[name], adapter)) for name in ("weight", "bias") if name in parts]
    for names in _PAIRS:
        if not parts.keys() & set(names):
            continue
        down, up = (parts.get(name, torch.empty(0)) for name in names)
        if down.ndim != 2 or up.ndim != 2 or len(down) != up.shape[1]:
            raise ModelError(f"the adapter {adapter.name} has no pair of matrices for {module}.")
        scale = adapter.config.scale(module, len(down))
        transposed |= "embedding" in names[0]
        magnitude = parts.get("lora_magnitude_vector")
        changes.append((f"{module}.weight", _adding(up, down, scale, magnitude, transposed, adapter)))
        if (bias := parts.get("lora_B.bias")) is not None:
            change = _Change(adapter=adapter, shape=tuple(bias.shape), apply=(scale * bias.float()).add)
            changes.append((f"{module}.bias", change))
    return changes


def _replacing(tensor: torch.Tensor, adapter: Adapter) -> _Change:
    return _Change(adapter=adapter, shape=tuple(tensor.shape), apply=lambda _: tensor.float())


def _adding(
    up: torch.Tensor,
    down: torch.Tensor,
    scale: float,
    magnitude: torch.Tensor | None,
    transposed: bool,
    adapter: Adapter,
) -> _Change:
    def apply(weight: torch.Tensor) -> torch.Tensor:
        total = (weight.T if transposed else weight) + (up.float() @ down.float()) * scale
        if magnitude is not None:  # DoRA learns each row's length apart from its direction
            total *= (magnitude.float().flatten() / total.norm(dim=1))[:, None]
        return total.T if transposed else total

    shape = (len(up), down.shape[1])
    return _Change(adapter=adapter, shape=shape[::-1] if transposed else shape, apply=apply)


def _misfit(adapter: Adapter, detail: str) -> ModelError:
    base = adapter.config.base_model_name_or_path or "another model"
    return ModelError(f"the adapter {adapter.name} was made for {base}: {detail}.")
