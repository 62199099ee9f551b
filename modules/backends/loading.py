"""Choose and load the back end for a checkpoint, with its draft. torch is imported only when that happens."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Final

from safetensors import SafetensorError

from modules.backends.contract import Backend
from modules.core.load_options import LoadOptions
from modules.core.memory import gpu_memory
from modules.errors import ModelError, describe, is_out_of_memory
from modules.weights.checkpoints.adapters import Adapter, adapter_weights
from modules.weights.checkpoints.local import CHECKPOINTS, checkpoints_in, is_gguf, weight_files
from modules.weights.checkpoints.signatures import require_weights
from modules.weights.checkpoints.sizes import footprint
from modules.weights.tokenizers.contract import Tokenizer

NEEDS_CODE: Final = "it needs to run Python code of its own. If you trust its authors, pass --trust-remote-code."

# OpenMP reads this when torch is first imported. By default its threads spin so long for each other that busy
# programs beside us slow decoding severalfold. This costs nothing on a quiet machine.
_SPINS: Final = "3000"
_IMPORTING: Final = threading.Lock()


class DraftError(ModelError):
    """The model might load without its draft."""


@contextmanager
def blaming_the_draft(name: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise DraftError(f"its draft model {name} cannot be used: {explain_failure(error)}") from error


@contextmanager
def using_torch() -> Iterator[None]:
    """Import torch, and keep other loads out: transformers' lazy imports can fail in two threads at once."""
    os.environ.setdefault("GOMP_SPINCOUNT", _SPINS)
    with _IMPORTING:
        import torch  # noqa: F401  before Numba, which then finds torch's OpenMP already loaded

        yield


def is_offloaded(options: LoadOptions) -> bool:
    """Whether weights that do not fit in memory may stay on the disk."""
    return bool(options.cpu_memory or (options.auto_devices and not options.cpu and gpu_memory()))


def explain_failure(error: Exception) -> str:
    if is_out_of_memory(error):
        return (
            "there is not enough memory. Close other programs, lower --cache-size, use --weights int8 or int4, "
            "or spread the model with --gpu-memory or --cpu-memory."
        )
    if isinstance(error, UnpicklingError):
        return "it is not a plain file of tensors, and anything else in it could run code."
    if isinstance(error, SafetensorError | EOFError) or "PytorchStreamReader" in str(error):
        return "a file of weights is damaged or incomplete. Download it again."
    if "trust_remote_code" in str(error):
        return NEEDS_CODE
    return describe(error)


def load_backend(
    path: Path, draft: Path | None, options: LoadOptions, adapters: Sequence[Adapter]
) -> tuple[Backend, Tokenizer]:
    backend, tokenizer = _load(path, options, adapters)
    if adapters:
        backend.description += f", with the LoRA {' and '.join(Path(each.name).name for each in adapters)}"
    if draft:
        with blaming_the_draft(options.draft_model):
            if not backend.speculates:
                raise ModelError(f"the model cannot check guesses where it runs ({backend.description}).")
            kept = {name: getattr(options, name) for name in ("threads", "trust_remote_code", "tuned_gpu")}
            small = LoadOptions(cpu=not backend.draws_among, weights="int8", cache_size=backend.budget / 4e9, **kept)
            backend.junior, tokens = _load(draft, small)
            _check_draft(backend.junior, tokens, tokenizer)
        backend.description += f", with {Path(options.draft_model or '').name} as its draft"
    return backend, tokenizer


def _check_draft(draft: Backend, its_tokens: Tokenizer, tokenizer: Tokenizer) -> None:
    ordinary = (token for token in tokenizer.ids.tolist() if token not in tokenizer.specials)
    if its_tokens.ids[-1] != tokenizer.ids[-1] or any(its_tokens.piece(at) != tokenizer.piece(at) for at in ordinary):
        raise ModelError("it has another vocabulary. Choose a small model of the same family.")
    if not draft.speculates:
        raise ModelError(f"it cannot take guesses back where it runs ({draft.description}).")


def require_model(path: Path) -> None:
    """Raise unless these are the files of a whole model."""
    if path.is_file() and path.suffix not in CHECKPOINTS:
        raise ModelError("a single file must be an RWKV checkpoint (.pth) or a .gguf. Otherwise, name its folder.")
    if path.is_dir() and not ((path / "config.json").is_file() and weight_files(path)):
        if checkpoints := [checkpoint.name for checkpoint in checkpoints_in(path)]:
            raise ModelError(f"name one of the checkpoints in it: {', '.join(checkpoints)}.")
        if adapter_weights(path):
            raise ModelError("it is a LoRA adapter. Load the model that it was made for, and apply it to that.")
        raise ModelError("the folder needs config.json and the weights, an RWKV .pth file, or a .gguf.")
    require_weights(path)


def _load(path: Path, options: LoadOptions, adapters: Sequence[Adapter] = ()) -> tuple[Backend, Tokenizer]:
    if adapters and path.is_file():
        raise ModelError("--lora needs a transformers model.")
    with using_torch():
        _use_threads(options.threads)
        if not is_offloaded(options):
            _require_room(path, options)
        return _open(path, options, adapters)


def _require_room(path: Path, options: LoadOptions) -> None:
    from modules.backends.devices import is_on_cpu

    advice = "Run it with llama.cpp's llama-server, which does not unpack them" if is_gguf(path) else None
    footprint(path, is_on_cpu(options)).require_room(options.weights, options.cpu, advice)


def _open(path: Path, options: LoadOptions, adapters: Sequence[Adapter]) -> tuple[Backend, Tokenizer]:
    if path.is_file() and not is_gguf(path):
        from modules.backends.rwkv_loading import load_rwkv

        return load_rwkv(path, options)
    if options.rwkv_state:
        raise ModelError("--rwkv-state needs an RWKV .pth model.")
    from modules.backends.transformers_loading import load_gguf, load_transformers

    return load_gguf(path, options) if path.is_file() else load_transformers(path, options, adapters)


def _use_threads(count: int | None) -> None:
    import torch

    from modules.kernels.cpu.compiling import use_threads

    torch.set_num_threads(use_threads(count or torch.get_num_threads()))
