"""The general path for RWKV 4 to 7: the `rwkv` package, with one state a sequence."""

import os
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any, Final

import numpy as np
import torch

from modules.backends.contract import STATE_PART, Backend, BatchItem, CachePart, Logits
from modules.backends.devices import cache_budget
from modules.backends.kv_cache.snapshots import SnapshotLimits, Snapshots, split_at_snapshots
from modules.core.load_options import LoadOptions
from modules.errors import ModelError
from modules.kernels.plans import HostArray
from modules.weights.rwkv_checkpoint import RwkvConfig

_DEVICE_AND_TYPE: Final = r"(cuda(:\d+)?|cpu|mps) (fp32|fp16|bf16)"
_STAGE: Final = rf"{_DEVICE_AND_TYPE}(i8)?( \*\d+\+?)?"
_ENVIRONMENT: Final = threading.Lock()

_State = list[torch.Tensor]


class PackageBackend(Backend[Snapshots[_State]]):
    """The back end that runs the `rwkv` package."""

    prefill_chunk, recurrent = 128, True

    def __init__(self, config: RwkvConfig, strategy: str, options: LoadOptions) -> None:
        _check_strategy(strategy, config.version)
        self.description = f"general path: RWKV-{config.version} on the rwkv package, {strategy}"
        self._model = _load_package_model(config, strategy)
        self._writes_in_place = "cuda" in strategy
        _, example = self._model.forward([0], None)
        self._state_bytes = sum(part.nbytes for part in example)
        self._example: _State = example
        self.budget = cache_budget(options, example[0].device)
        self._limits = SnapshotLimits.within(self.budget, self._state_bytes)
        self._initial: _State = []
        if tuned := config.initial_states:
            self._initial = [torch.zeros_like(part) for part in example]
            for layer, state in tuned.items():
                self._initial[3 * layer + 1].copy_(state if config.version.startswith("7") else state.mT)

    def cache_bytes(self, length: int) -> int:
        return int(self._limits.most_states * self._state_bytes)

    def open(self, source: Sequence[int] = ()) -> Snapshots[_State]:
        return Snapshots(self._initial)

    def forward(self, items: Sequence[BatchItem[Snapshots[_State]]]) -> list[Logits]:
        return list(map(self._forward, items))

    def fork(self, cache: Snapshots[_State]) -> Snapshots[_State]:
        return cache.fork()

    def rewind(self, cache: Snapshots[_State], length: int) -> int:
        cache.rewind(length)
        return cache.rewind_point(length)

    def rewind_point(self, cache: Snapshots[_State], length: int) -> int:
        return cache.rewind_point(length)

    def compact(self, cache: Snapshots[_State]) -> None:
        cache.compact()

    def free(self, cache: Snapshots[_State]) -> None:
        cache.rewind(0)

    def parts(self, length: int) -> Iterator[CachePart]:
        yield CachePart(length, STATE_PART)

    def export(self, cache: Snapshots[_State], part: CachePart) -> list[HostArray]:
        return [tensor.float().contiguous().cpu().numpy() for tensor in cache.all[part.end]]

    def restore(self, cache: Snapshots[_State], length: int, read: Callable[[CachePart], list[HostArray]]) -> None:
        arrays = read(CachePart(length, STATE_PART))
        state = [torch.from_numpy(array).to(like) for array, like in zip(arrays, self._example, strict=True)]
        cache.record({length: state}, [length], self._limits)

    def _forward(self, item: BatchItem[Snapshots[_State]]) -> Logits:
        length, rows = max(item.cache.all), []
        item.cache.forget_before(length - self._limits.recent)
        states = {length: item.cache.all[length]}
        for part in split_at_snapshots(item, length):
            logits, states[length + len(part.tokens)] = self._advance(states[length], part.tokens, part.logit_rows)
            length += len(part.tokens)
            rows.append(logits)
        item.cache.record(states, item.snapshots, self._limits)
        return np.concatenate(rows)

    def _advance(self, before: _State, tokens: Sequence[int], count: int) -> tuple[Logits, _State]:
        state = [part.clone() if self._writes_in_place else part for part in before]
        logits, after = self._model.forward(list(tokens), state or None, count > 1)
        rows = np.atleast_2d(logits.float().cpu().numpy())
        return rows[len(rows) - count :], after


def _check_strategy(strategy: str, version: str) -> None:
    """Refuse what the package would silently ignore: `i4`, and for RWKV-7 any split."""
    if version.startswith("7"):
        pattern, advice = _DEVICE_AND_TYPE, "one device and fp32, fp16 or bf16, such as 'cuda fp16'"
    else:
        pattern, advice = rf"{_STAGE}( ?-> ?{_STAGE})*", "a form such as 'cpu fp32' or 'cuda fp16i8 *10 -> cpu fp32'"
    if not re.fullmatch(pattern, strategy):
        raise ModelError(f"the strategy {strategy!r} does not suit RWKV-{version}, which takes {advice}.")
    if "cuda" in strategy and not torch.cuda.is_available():
        raise ModelError(f"the strategy {strategy!r} needs a CUDA GPU, and torch finds none. Use 'cpu fp32'.")


def _load_package_model(config: RwkvConfig, strategy: str) -> Any:
    """Load a model with its own copy of `rwkv.model`, which keeps the version, device and type in module globals."""
    is_7 = config.version.startswith("7")
    spec = spec_from_file_location("rwkv_model_copy", str(files("rwkv") / "model.py"))
    if spec is None or spec.loader is None:
        raise ModelError("the rwkv package is not installed properly.")
    module = module_from_spec(spec)
    module.__dict__["print"] = lambda *_, **__: None
    name = str(config.path).removesuffix(".pth")
    switches = {"RWKV_V7_ON": str(int(is_7)), "RWKV_DE_VERSION": str(int(config.version == "7a"))}
    with _package_settings(switches):
        spec.loader.exec_module(module)
        return module.RWKV(name, strategy) if is_7 else module.RWKV(name, strategy, verbose=False)


@contextmanager
def _package_settings(switches: dict[str, str]) -> Iterator[None]:
    """Set the package's environment switches. Afterwards undo its TF32, which would round for other models."""
    with _ENVIRONMENT, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*torch.jit.*")
        cuda, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        before = cuda.allow_tf32, cudnn.allow_tf32, cudnn.benchmark
        os.environ.update(switches)
        try:
            yield
        finally:
            for name in switches:
                del os.environ[name]
            cuda.allow_tf32, cudnn.allow_tf32, cudnn.benchmark = before
