"""Choose and load the back end for a checkpoint, with its draft model. torch is imported only when that happens."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Final, NamedTuple

from modules.backends.contract import Backend
from modules.backends.drafting import attach_draft
from modules.backends.load_errors import draft_errors
from modules.core.load_option_types import ModelKind
from modules.core.load_options import LoadOptions
from modules.core.memory import gpu_memory
from modules.errors import ModelError
from modules.weights.checkpoints.adapters import Adapter
from modules.weights.checkpoints.sizes import footprint
from modules.weights.tokenizers.contract import Tokenizer

# How long an idle OpenMP thread spins before it sleeps, read when torch is first imported. With the default, busy
# programs beside us slow decoding severalfold. This value costs nothing on a quiet machine.
_SPIN_COUNT: Final = "3000"
_IMPORTING: Final = threading.Lock()


class ModelFiles(NamedTuple):
    kind: ModelKind
    path: Path
    """A checkpoint, or the folder of a transformers model."""
    chat_template: str | None = None
    """Takes the place of the model's own."""


@contextmanager
def using_torch() -> Iterator[None]:
    """Import torch, and keep other loads out: transformers' lazy imports can fail in two threads at once."""
    os.environ.setdefault("GOMP_SPINCOUNT", _SPIN_COUNT)
    with _IMPORTING:
        import torch  # noqa: F401  before Numba, so that both share torch's OpenMP

        yield


def is_offloaded(options: LoadOptions) -> bool:
    """Whether weights that do not fit in memory may stay on the disk."""
    return bool(options.cpu_memory or (options.auto_devices and not options.cpu and gpu_memory()))


def draft_options(options: LoadOptions) -> LoadOptions:
    """Return the options of a model's draft model, which takes only those about the machine."""
    return LoadOptions(
        weights="int8",
        loader="tokenloom",
        cpu=options.cpu,
        threads=options.threads,
        tuned_gpu=options.tuned_gpu,
        trust_remote_code=options.trust_remote_code,
    )


def load_backend(files: ModelFiles, options: LoadOptions, adapters: Sequence[Adapter]) -> tuple[Backend, Tokenizer]:
    """Load a model with its adapters. Call it on the engine's thread."""
    backend, tokenizer = _load(files, options, adapters)
    tokenizer.chat_template = files.chat_template or tokenizer.chat_template
    if adapters:
        backend.description += f", with the LoRA {' and '.join(Path(each.name).name for each in adapters)}"
    return backend, tokenizer


def add_draft(backend: Backend, tokenizer: Tokenizer, draft: ModelFiles, options: LoadOptions) -> None:
    """Load the draft model that `options` names, and attach it. Any failure is a DraftError."""
    with draft_errors(options.draft_model):
        if not backend.speculates:
            raise ModelError(f"the model cannot verify draft tokens where it runs ({backend.description}).")
        # The draft model runs on the target's device, with a cache a quarter as large.
        on_gpu = bool(backend.device_vocabulary_size)
        small = replace(draft_options(options), cpu=not on_gpu, tuned_gpu=on_gpu, cache_size=backend.budget / 4e9)
        if not on_gpu:  # a third fewer bytes than int8, for 2% fewer accepted tokens
            small = replace(small, weights="int5")
        attach_draft(backend, tokenizer, *_load(draft, small, is_draft=True))
    backend.description += f", with {Path(options.draft_model or '').name} as its draft"


def _load(
    files: ModelFiles, options: LoadOptions, adapters: Sequence[Adapter] = (), is_draft: bool = False
) -> tuple[Backend, Tokenizer]:
    with using_torch():
        _use_threads(options.threads)
        if files.kind == "gguf":
            from modules.backends.gguf_loading import load_gguf

            return load_gguf(files.path, options, is_draft)
        if files.kind == "rwkv":
            from modules.backends.rwkv_loading import load_rwkv

            require_room(files.path, options)
            return load_rwkv(files.path, options)
        from modules.backends.transformers_loading import load_transformers

        return load_transformers(files.path, options, adapters)


def require_room(path: Path, options: LoadOptions) -> None:
    from modules.backends.devices import is_on_cpu

    if not is_offloaded(options):
        footprint(path, is_on_cpu(options)).require_room(options.weights, options.cpu)


def _use_threads(count: int | None) -> None:
    import torch

    from modules.kernels.cpu.compiling import use_threads

    torch.set_num_threads(use_threads(count or torch.get_num_threads()))
