"""From a model's name to a Model. torch and transformers are imported only when a model is loaded."""

import logging
import os
import shutil
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from traceback import clear_frames
from typing import Any, Final

from safetensors import SafetensorError

from modules.adapters import Adapter, adapter_weights
from modules.backends.contract import Backend, LoadOptions, Tokenizer
from modules.content import default_data_dir
from modules.errors import InputError, ModelError, describe, is_out_of_memory
from modules.hub import CHECKPOINTS, Progress, Report, fetch, keep_private, revision, weight_files
from modules.memory import give_back, gpu_memory, parse_amount
from modules.model import AnyModel, Model
from modules.remote.address import Address, is_url, public_name
from modules.remote.llama_server import LlamaServer
from modules.remote.model import RemoteModel
from modules.sizes import require_room

logger = logging.getLogger(__name__)

_CHOICES: Final = {"weights": ("exact", "int8", "int4"), "cache_type": (None, "float32", "float16")}


class DraftError(ModelError):
    """The model might load without its draft."""


def load_model(
    name: str | os.PathLike[str],
    *,
    model_dir: Path | None = None,
    lora_dir: Path | None = None,
    state_dir: Path | None = None,
    report: Report = lambda _: None,
    **options: Any,
) -> AnyModel:
    """Load a Hub id, a folder, an RWKV `.pth`, a `.gguf`, a name under `model_dir`, or a server's URL.

    `state_dir` is where an RWKV model may keep the states of chats. `options` are those of LoadOptions.
    """
    name, chosen = os.fspath(name), LoadOptions(**options)
    loras = [chosen.lora] if isinstance(chosen.lora, str | os.PathLike) else chosen.lora or ()
    chosen = replace(chosen, lora=tuple(dict.fromkeys(map(str, loras))))
    for option in ("threads", "ctx_size", "cache_size", "state_cache_size"):
        if (getattr(chosen, option) or 0) < 0:
            raise InputError(f"{option} cannot be negative.")
    for option, choices in _CHOICES.items():
        if getattr(chosen, option) not in choices:
            raise InputError(f"{option} must be one of: {', '.join(filter(None, choices))}.")
    if isinstance(chosen.gpu_memory, str | int | float):
        chosen = replace(chosen, gpu_memory=[chosen.gpu_memory])
    for limit in (*chosen.gpu_memory, chosen.cpu_memory or 0):
        parse_amount(limit)
    keep_private()
    try:
        if is_url(name):
            _refuse_engine_options(chosen, "a remote server")
            return RemoteModel(public_name(name), Address(name, chosen.remote_key), chosen)
        path = find_local(name, model_dir) or fetch(name, report, chosen.trust_remote_code)
        if _is_gguf(path):
            _refuse_engine_options(chosen, "a GGUF file")
        draft = _find_draft(chosen, model_dir, report)
        adapters = [_find_adapter(str(each), lora_dir, report) for each in chosen.lora]
        report(Progress("loading"))
        states = (state_dir, int(chosen.state_cache_size * 1e9)) if state_dir and chosen.state_cache_size else None
        model: AnyModel
        if _is_gguf(path) and (child := _llama_server(path, chosen)):
            model = RemoteModel(name, child.address, chosen, child)
        else:
            model = Model(name, partial(_load_with_draft, path, draft, chosen, adapters), chosen.ctx_size, states)
        model.revision, model.lora = revision(path), tuple(adapter.name for adapter in adapters)
        return model
    except Exception as error:
        _let_go(error)
        kind = DraftError if isinstance(error, DraftError) else ModelError
        raise kind(f"Cannot load {public_name(name)}: {_explain(error)}") from error


def load_options(flags: Namespace) -> dict[str, Any]:
    """Those that were given."""
    values = {option.name: getattr(flags, option.name) for option in fields(LoadOptions)}
    return {name: value for name, value in values.items() if value is not None and value is not False}


def find_local(name: str, model_dir: Path | None = None) -> Path | None:
    """The checkpoint or folder that a name means on this machine, if any."""
    if is_url(name):
        return None
    given = Path(name).expanduser()
    folder = Path(model_dir or default_data_dir() / "models").expanduser()
    for path in (given, folder / given, *(folder / f"{given}{suffix}" for suffix in CHECKPOINTS)):
        if name and path.exists():
            checkpoints = [] if (path / "config.json").is_file() else _checkpoints(path)
            return (checkpoints[0] if len(checkpoints) == 1 else path).absolute()
    return None


def _refuse_engine_options(options: LoadOptions, kind: str) -> None:
    for option in ("weights", "cache_type", "draft_model", "lora"):
        if getattr(options, option) != getattr(LoadOptions, option):
            raise ModelError(f"--{option.replace('_', '-')} does not apply to {kind}.")


def _find_draft(options: LoadOptions, model_dir: Path | None, report: Report) -> Path | None:
    if not options.draft_model or options.no_speculation:
        return None
    name = os.fspath(options.draft_model)
    with _blaming_the_draft(public_name(name)):
        if is_url(name) or name.endswith(".gguf"):
            raise ModelError("it must be a transformers model or an RWKV checkpoint.")
        return find_local(name, model_dir) or fetch(name, report, options.trust_remote_code)


def _find_adapter(name: str, lora_dir: Path | None, report: Report) -> Adapter:
    try:
        return Adapter.read(name, find_local(name, lora_dir or default_data_dir() / "loras") or fetch(name, report))
    except (ModelError, InputError) as error:
        raise ModelError(f"the adapter {name} cannot be used: {error}") from error


@contextmanager
def _blaming_the_draft(name: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise DraftError(f"its draft model {name} cannot be used: {_explain(error)}") from error


def _checkpoints(folder: Path) -> list[Path]:
    return sorted(path for suffix in CHECKPOINTS for path in folder.glob(f"*{suffix}"))


def _is_gguf(path: Path) -> bool:
    return path.suffix == ".gguf" and path.is_file()


def _llama_server(path: Path, options: LoadOptions) -> LlamaServer | None:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ModelError("it is not a GGUF file. Download it again.")
    if options.general_path:
        return None
    if program := shutil.which("llama-server"):
        return LlamaServer(program, path, options)
    logger.warning(
        "llama-server is not on PATH, so transformers unpacks %s, and --gpu-layers and --extra-flags do nothing. "
        "With llama.cpp installed, the weights stay quantised: less memory, faster replies and more architectures.",
        path.name,
    )
    return None


def _let_go(error: BaseException | None) -> None:
    """A traceback would keep all that was loaded so far."""
    while error:
        clear_frames(error.__traceback__)
        error = error.__cause__
    give_back()


def _explain(error: Exception) -> str:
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
        return "it needs to run Python code of its own. If you trust its authors, pass --trust-remote-code."
    return describe(error)


def _load_with_draft(
    path: Path, draft: Path | None, options: LoadOptions, adapters: Sequence[Adapter]
) -> tuple[Backend, Tokenizer]:
    backend, tokenizer = _load(path, options, adapters)
    if adapters:
        backend.description += f", with the LoRA {' and '.join(Path(each.name).name for each in adapters)}"
    if draft:
        with _blaming_the_draft(public_name(os.fspath(options.draft_model or ""))):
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


def _load(path: Path, options: LoadOptions, adapters: Sequence[Adapter] = ()) -> tuple[Backend, Tokenizer]:
    if path.is_file() and path.suffix not in CHECKPOINTS:
        raise ModelError("a single file must be an RWKV checkpoint (.pth) or a .gguf. Otherwise, name its folder.")
    if path.is_dir() and not ((path / "config.json").is_file() and weight_files(path)):
        if checkpoints := [checkpoint.name for checkpoint in _checkpoints(path)]:
            raise ModelError(f"name one of the checkpoints in it: {', '.join(checkpoints)}.")
        if adapter_weights(path):
            raise ModelError("it is a LoRA adapter. Load the model that it was made for, and apply it to that.")
        raise ModelError("the folder needs config.json and the weights, an RWKV .pth file, or a .gguf.")
    if adapters and path.is_file():
        raise ModelError("--lora needs a transformers model.")
    _use_threads(options.threads)
    if not (options.cpu_memory or (options.auto_devices and not options.cpu and gpu_memory())):  # those use the disk
        require_room(path, options.weights, options.cpu)
    if path.is_file() and not _is_gguf(path):
        from modules.backends.rwkv_loading import load_rwkv

        return load_rwkv(path, options)
    if options.rwkv_state:
        raise ModelError("--rwkv-state needs an RWKV .pth model.")
    from modules.backends.transformers_loading import load_gguf, load_transformers

    return load_gguf(path, options) if path.is_file() else load_transformers(path, options, adapters)


def _use_threads(count: int | None) -> None:
    import torch  # before Numba, which then finds torch's OpenMP already loaded

    from modules.kernels.compiling import use_threads

    torch.set_num_threads(use_threads(count or torch.get_num_threads()))
