"""Our CPU kernels inside transformers' models, for matmuls, experts and norms. Activations are float32."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final, Self, cast

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from transformers.integrations.moe import ExpertsInterface

from modules.backends.architectures.layers.mlp import GEGLU, SWIGLU
from modules.backends.packer import EMBEDDING_BITS, Packer
from modules.kernels.cpu.matmul import PanelMatrix
from modules.kernels.cpu.vectors import PANEL
from modules.kernels.formats.registry import HALF_FORMATS
from modules.kernels.layer_options import Glu
from modules.kernels.ops import Experts, Ops
from modules.kernels.plans import HostArray

IMPLEMENTATION: Final = "tokenloom"
"""Our name in transformers' interfaces."""


def as_rows(tensor: torch.Tensor) -> HostArray:
    return tensor.reshape(-1, tensor.shape[-1]).contiguous().numpy()


def _linear(ops: Ops[HostArray], matrix: PanelMatrix, inputs: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    outputs = ops.linear(as_rows(inputs), matrix, None if bias is None else bias.numpy())
    return torch.from_numpy(outputs.reshape(*inputs.shape[:-1], matrix.rows))


class PackedWeight(torch.Tensor):
    """A packed matrix, or a stack of experts' matrices, that looks like a float32 tensor.

    Modelling code often reaches past a layer to its `.weight`. Matmuls and look-ups use the panels, and any other
    operation gets a float32 copy, so the result is right in every architecture.
    """

    ops: Ops[HostArray]
    matrices: list[PanelMatrix]

    @staticmethod
    def __new__(cls: type[Self], ops: Ops[HostArray], matrices: list[PanelMatrix], stacked: bool = False) -> Self:
        shape = (len(matrices), matrices[0].rows, matrices[0].columns)
        weight = torch.Tensor._make_wrapper_subclass(cls, shape if stacked else shape[1:], dtype=torch.float32)
        weight.ops, weight.matrices = ops, matrices
        return weight

    def unpack(self) -> torch.Tensor:
        return torch.from_numpy(np.stack([m.gather(np.arange(m.rows)) for m in self.matrices])).view(self.shape)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        match args:
            case [inputs, PackedWeight(ndim=2) as weight, *bias] if func is nn.functional.linear:
                return _linear(weight.ops, weight.matrices[0], inputs, *bias, **kwargs or {})
            case [rows, PackedWeight(ndim=2) as weight] if func is nn.functional.embedding:
                return torch.from_numpy(weight.ops.embed(weight.matrices[0], rows.numpy()))
            case [PackedWeight() as stack, int() | torch.Tensor(ndim=0) as expert] if (
                func is torch.Tensor.__getitem__ and stack.ndim == 3
            ):
                return PackedWeight(stack.ops, [stack.matrices[int(expert)]])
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
        self._multiply = partial(_linear, weight.ops, weight.matrices[0])

    def forward(self, inputs: torch.Tensor) -> Any:
        return self._multiply(inputs, self.bias)


def pack_model(model: Any, packer: Packer[HostArray]) -> None:
    """Pack the large weights, if they have 16 bits or are to be quantised, and make everything else float32."""
    packed: dict[int, PackedWeight] = {}  # by address, because an embedding and the head may be one tensor
    for path, module in list(model.named_modules()):
        if expert_activation(module):
            halves = module.gate_up_proj.detach().chunk(2, dim=1)
            stacks = enumerate([*halves, module.down_proj.detach()])
            set_experts(
                module, packer.ops, [packer.experts(f"{path}.{at}", partial(list, each)) for at, each in stacks]
            )
        is_table = isinstance(module, nn.Embedding) or module is model.get_output_embeddings()
        for name, weight in list(module.named_parameters(recurse=False)):
            if (weight.dtype in HALF_FORMATS or packer.format) and _is_packable(module, weight):
                if weight.data_ptr() not in packed:
                    matrices = [
                        _pack(packer, f"{path}.{name}.{index}", part, EMBEDDING_BITS if is_table else 0)
                        for index, part in enumerate(weight.detach().view(-1, *weight.shape[-2:]))
                    ]
                    packed[weight.data_ptr()] = PackedWeight(packer.ops, matrices, stacked=weight.ndim == 3)
                set_weight(module, name, packed[weight.data_ptr()])
    use_kernels(model.float(), packer.ops)


def use_kernels(model: Any, ops: Ops[HostArray]) -> None:
    """Let a model's packed linear layers and its RMS norms call our kernels directly."""
    for name, module in list(model.named_modules()):
        if type(module) is nn.Linear and isinstance(module.weight, PackedWeight):
            model.set_submodule(name, PackedLinear(module.weight, module.bias))
        elif type(module).__name__.endswith("RMSNorm") and (norm := _as_rms_norm(module, ops)):
            module.forward = norm


def set_weight(module: nn.Module, name: str, weight: PackedWeight) -> None:
    delattr(module, name)
    setattr(module, name, weight)


def expert_activation(module: Any) -> Glu | None:
    """Return the activation of a module of experts that `Ops.mix_experts` computes, and None for any other module."""
    marks = ("has_gate", "is_concatenated", "is_transposed", "has_bias", "has_post_expert_norm")
    if [getattr(module, mark, None) for mark in marks] != [True, True, False, False, False]:
        return None
    if any(size % PANEL for size in module.down_proj.shape[1:]):
        return None
    probe = torch.linspace(-40, 40, 2 * module.down_proj.shape[2])[None].flip(1)
    gates, values = probe.chunk(2, dim=1)
    known: dict[Glu, Any] = {SWIGLU: nn.functional.silu, GEGLU: partial(nn.functional.gelu, approximate="tanh")}
    gated = module._apply_gate(probe), module._apply_gate(probe / -10)
    expected = {glu: (own(gates) * values, own(gates / -10) * values / -10) for glu, own in known.items()}
    return next(
        (glu for glu, pair in expected.items() if all(map(partial(torch.allclose, atol=1e-5), gated, pair))), None
    )


def set_experts(module: Any, ops: Ops[HostArray], matrices: Sequence[Any]) -> None:
    """Give a module its experts' gate, up and down projections, in place of its own weights."""
    activation = expert_activation(module)
    assert activation
    module.kernel = (ops, Experts(*matrices[:3], number=len(module.down_proj), activation=activation))  # type: ignore[misc]
    del module.gate_up_proj, module.down_proj
    ExpertsInterface.register(IMPLEMENTATION, _mix_experts)
    module.config = type("ExpertsConfig", (), {"_experts_implementation": IMPLEMENTATION})  # other layers' may be eager


def _mix_experts(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> Any:
    ops, experts = module.kernel
    mixed = ops.mix_experts(
        as_rows(hidden_states), as_rows(top_k_index.long()), as_rows(top_k_weights.float()), experts
    )
    return torch.from_numpy(mixed).view(hidden_states.shape)


def _as_rms_norm(module: Any, ops: Ops[HostArray]) -> Callable[..., Any] | None:
    """Return our kernel as the module's forward, if that computes the same on a probe."""
    weight, own = getattr(module, "weight", None), module.forward
    epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if not isinstance(epsilon, float) or not isinstance(weight, torch.Tensor) or weight.ndim != 1:
        return None

    def norm(scales: HostArray, rows: torch.Tensor, *others: Any, **named: Any) -> Any:
        if others or named or rows.shape[-1] != len(scales) or rows.dtype != torch.float32:
            return own(rows, *others, **named)
        return torch.from_numpy(ops.rms_norm(as_rows(rows), scales, epsilon)).view(rows.shape)

    probe = torch.linspace(-1, 3, len(weight)) * torch.tensor([[[1], [epsilon**0.5]]])
    try:
        expected = own(probe)
    except (TypeError, RuntimeError, ValueError):  # it takes other inputs
        return None
    candidates = (partial(norm, ops.array(weight.detach() + offset)) for offset in (0, 1))
    return next(
        (each for each in candidates if expected.shape == probe.shape and each(probe).allclose(expected, 1e-5, 1e-6)),
        None,
    )


def _pack(packer: Packer[HostArray], name: str, weight: torch.Tensor, min_bits: int) -> PanelMatrix:
    if not packer.format:  # in place, because the model's own copy could not be freed
        return PanelMatrix.of([weight], allocate=None)
    return cast(PanelMatrix, packer.matrix(name, lambda: [weight], min_bits))


def _is_packable(module: nn.Module, weight: torch.Tensor) -> bool:
    if isinstance(module, nn.Linear | nn.Embedding):
        return weight.ndim == 2
    return weight.ndim == 3 and getattr(module, "is_transposed", None) is False  # transformers' mark on its experts
