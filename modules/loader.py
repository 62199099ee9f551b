"""From a model's name to a Model. torch and transformers are imported only when a model is loaded."""

import os
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from safetensors import SafetensorError

from modules.backends.contract import Backend, LoadOptions, Tokenizer
from modules.content import default_data_dir
from modules.errors import InputError, ModelError, describe
from modules.hub import Progress, Report, fetch_file, fetch_model, keep_private, weight_files
from modules.model import Model


def load_model(
    name: str | os.PathLike[str], *, model_dir: Path | None = None, report: Report = lambda _: None, **options: Any
) -> Model:
    """Load a Hub id, a folder, an RWKV `.pth`, or a name under `model_dir`. `options` are those of LoadOptions."""
    name, chosen = os.fspath(name), LoadOptions(**options)
    for option in ("threads", "ctx_size", "cache_size"):
        if (getattr(chosen, option) or 0) < 0:
            raise InputError(f"{option} cannot be negative.")
    keep_private()
    try:
        path = find_local(name, model_dir) or _download(name, report, chosen)
        report(Progress("loading"))
        return Model(name, partial(_load, path, chosen), chosen.ctx_size)
    except Exception as error:
        raise ModelError(f"Cannot load {name}: {_explain(error)}") from error


def find_local(name: str, model_dir: Path | None = None) -> Path | None:
    """The checkpoint or folder that a name means on this machine, if any."""
    given = Path(name).expanduser()
    folder = Path(model_dir or default_data_dir() / "models").expanduser()
    for path in (given, folder / given, folder / f"{given}.pth"):
        if name and path.exists():
            checkpoints = [] if (path / "config.json").is_file() else list(path.glob("*.pth"))
            return (checkpoints[0] if len(checkpoints) == 1 else path).absolute()
    return None


def _explain(error: Exception) -> str:
    if isinstance(error, UnpicklingError):
        return "it is not a plain file of tensors, and anything else in it could run code."
    if isinstance(error, SafetensorError | EOFError) or "PytorchStreamReader" in str(error):
        return "a file of weights is damaged or incomplete. Download it again."
    if "trust_remote_code" in str(error):
        return "it needs to run Python code of its own. If you trust its authors, pass --trust-remote-code."
    return describe(error)


def _download(name: str, report: Report, options: LoadOptions) -> Path:
    parts = name.split("/")
    is_checkpoint = name.endswith(".pth")
    if name.startswith(("/", ".", "~")) or "\\" in name or is_checkpoint != (len(parts) > 2):
        raise ModelError("there is no such file or folder.")
    if is_checkpoint:
        return fetch_file("/".join(parts[:2]), "/".join(parts[2:]), report)
    return fetch_model(name, report, options.trust_remote_code)


def _load(path: Path, options: LoadOptions) -> tuple[Backend, Tokenizer]:
    if path.is_file() and path.suffix != ".pth":
        raise ModelError("a single file must be an RWKV checkpoint ending in .pth. Otherwise, name the model's folder.")
    if path.is_dir() and not ((path / "config.json").is_file() and weight_files(path)):
        if checkpoints := sorted(checkpoint.name for checkpoint in path.glob("*.pth")):
            raise ModelError(f"name one of the checkpoints in it: {', '.join(checkpoints)}.")
        raise ModelError("the folder needs config.json and the weights, or an RWKV .pth file.")
    _use_threads(options.threads)
    if path.is_file():
        from modules.backends.rwkv_backend import load_rwkv

        return load_rwkv(path, options)
    from modules.backends.transformers_loading import load_transformers

    return load_transformers(path, options)


def _use_threads(count: int | None) -> None:
    import torch  # before Numba, which then finds torch's OpenMP already loaded

    from modules.kernels.compiling import use_threads

    torch.set_num_threads(use_threads(count or torch.get_num_threads()))
