"""Our CPU matmul inside transformers' models: 16-bit weights stay as they are, and are multiplied in float32."""

from collections.abc import Callable
from typing import Any, Self, cast

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from modules.backends.packer import EMBEDDING_BITS, Packer
from modules.kernels.cpu.matmul import PanelMatrix
from modules.kernels.formats.registry import HALF_FORMATS
from modules.kernels.plans import HostArray


def _linear(matrix: PanelMatrix, inputs: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    array = inputs.numpy(force=True)
    outputs = matrix.multiply(array.reshape(-1, array.shape[-1]))
    result = torch.from_numpy(outputs.reshape(*array.shape[:-1], matrix.rows))
    return result if bias is None else result.add_(bias)


class PackedWeight(torch.Tensor):
    """A packed matrix, or a stack of experts' matrices, that looks like a float32 tensor.

    Modelling code often reaches past a layer to its `.weight`. Matmuls and look-ups use the panels, and any other
    operation gets a float32 copy, so the result is right in every architecture.
    """

    matrices: list[PanelMatrix]

    @staticmethod
    def __new__(cls: type[Self], matrices: list[PanelMatrix], stacked: bool) -> Self:
        shape = (len(matrices), matrices[0].rows, matrices[0].columns)
        weight = torch.Tensor._make_wrapper_subclass(cls, shape if stacked else shape[1:], dtype=torch.float32)
        weight.matrices = matrices
        return weight

    def unpack(self) -> torch.Tensor:
        return torch.from_numpy(np.stack([m.gather(np.arange(m.rows)) for m in self.matrices])).view(self.shape)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        match args:
            case [inputs, PackedWeight(ndim=2) as weight, *bias] if func is nn.functional.linear:
                return _linear(weight.matrices[0], inputs, *bias, **kwargs or {})
            case [rows, PackedWeight(ndim=2) as weight] if func is nn.functional.embedding:
                return torch.from_numpy(weight.matrices[0].gather(rows.numpy()))
            case [PackedWeight() as stack, int() | torch.Tensor(ndim=0) as expert] if (
                func is torch.Tensor.__getitem__ and stack.ndim == 3
            ):
                return PackedWeight([stack.matrices[int(expert)]], stacked=False)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(PackedWeight, PackedWeight.unpack, (args, kwargs or {}))
        return func(*args, **kwargs)


class PackedLinear(nn.Module):
    """Takes the place of an `nn.Linear`, with less overhead a call than going through its weight."""

    def __init__(self, weight: PackedWeight, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, None if bias is None else bias.detach()
        self.out_features, self.in_features = weight.shape
        self._matrix = weight.matrices[0]

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return _linear(self._matrix, inputs, self.bias)


def pack_model(model: Any, packer: Packer[HostArray]) -> None:
    """Pack the large weights, if they have 16 bits or are to be quantised, and make everything else float32."""
    packed: dict[int, PackedWeight] = {}  # by address, because an embedding and the head may be one tensor
    for path, module in list(model.named_modules()):
        is_table = isinstance(module, nn.Embedding) or module is model.get_output_embeddings()
        for name, weight in list(module.named_parameters(recurse=False)):
            if (weight.dtype in HALF_FORMATS or packer.format) and _is_packable(module, weight):
                if weight.data_ptr() not in packed:
                    matrices = [
                        _pack(packer, f"{path}.{name}.{index}", part, EMBEDDING_BITS if is_table else 0)
                        for index, part in enumerate(weight.detach().view(-1, *weight.shape[-2:]))
                    ]
                    packed[weight.data_ptr()] = PackedWeight(matrices, stacked=weight.ndim == 3)
                delattr(module, name)
                setattr(module, name, packed[weight.data_ptr()])
    model.float()
    for name, module in list(model.named_modules()):
        if type(module) is nn.Linear and isinstance(module.weight, PackedWeight):
            model.set_submodule(name, PackedLinear(module.weight, module.bias))


def _pack(packer: Packer[HostArray], name: str, weight: torch.Tensor, min_bits: int) -> PanelMatrix:
    if not packer.format:  # in place, because the model's own copy could not be freed
        return PanelMatrix.of([weight], allocate=None)
    return cast(PanelMatrix, packer.matrix(name, lambda: [weight], min_bits))


def _is_packable(module: nn.Module, weight: torch.Tensor) -> bool:
    if isinstance(module, nn.Linear | nn.Embedding):
        return weight.ndim == 2
    return weight.ndim == 3 and getattr(module, "is_transposed", None) is False  # transformers' mark on its experts
