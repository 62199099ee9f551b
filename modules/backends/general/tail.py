"""The matmuls that no cache depends on. A prefill needs them only for the tokens whose logits it wants."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from modules.backends.general.packed import PackedLinear


class Tail:
    """That is the end of the last layer, or over half of a model whose later layers share an earlier one's cache."""

    def __init__(self) -> None:
        self.layers: set[PackedLinear] = set()
        self._before: set[PackedLinear] = set()
        self._cached: list[torch.Tensor] = []
        self._tokens, self._rows = 0, torch.zeros(0)

    @contextmanager
    def finding(self, model: Any) -> Iterator[None]:
        """Watch one pass, in which `note_cached` is called, and then take over the layers that came after."""
        with ExitStack() as hooks:
            for module in model.modules():
                if isinstance(module, PackedLinear):
                    hooks.enter_context(module.register_forward_pre_hook(lambda own, _: self.layers.add(own)))
            yield
        self.layers -= self._before
        for layer in self.layers:
            layer.forward = partial(self._multiply, layer)  # type: ignore[method-assign]

    def note_cached(self, *tensors: torch.Tensor) -> None:
        known = {each.data_ptr() for each in self._cached}
        if any(each.data_ptr() not in known for each in tensors):
            self._before |= self.layers
            self._cached += tensors  # kept, so that no later tensor gets the same address

    def begin_pass(self, tokens: int, logit_rows: torch.Tensor) -> None:
        self._tokens, self._rows = tokens, logit_rows

    def _multiply(self, layer: PackedLinear, inputs: torch.Tensor) -> Any:
        if len(self._rows) == self._tokens or inputs.shape[:-1] != (1, self._tokens):
            return PackedLinear.forward(layer, inputs)
        outputs = inputs.new_zeros(1, self._tokens, layer.out_features)
        if len(self._rows):
            outputs[:, self._rows] = PackedLinear.forward(layer, inputs[:, self._rows])
        return outputs
