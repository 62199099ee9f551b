"""The one path from a name and options to a Model. torch and transformers are imported only when a model loads.

The options are parsed, `ModelSource` says what the name means, missing files are downloaded, and then a remote
server, llama-server or our own engine runs the model.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from traceback import clear_frames

from modules.backends.gguf_runner import llama_server_for
from modules.backends.load_errors import DraftError, draft_errors, explain_failure
from modules.backends.loading import ModelFiles, draft_options, load_backend
from modules.backends.preflight import preflight, require_model
from modules.core.load_options import LoadOptions
from modules.core.memory import give_back
from modules.errors import InputError, ModelError
from modules.models.local import LocalModel
from modules.models.model import Model
from modules.models.remote.address import Address, public_name
from modules.models.remote.llama_server import LlamaServer
from modules.models.remote.model import RemoteModel
from modules.models.source import ModelSource
from modules.storage.content import default_data_dir
from modules.weights.checkpoints.adapters import Adapter
from modules.weights.checkpoints.local import find_local, revision
from modules.weights.checkpoints.sizes import size_on_disk
from modules.weights.download.hub import disable_telemetry, fetch
from modules.weights.download.progress import Progress, Report


def load_model(
    name: str | os.PathLike[str], *, state_dir: Path | None = None, report: Report = lambda _: None, **options: object
) -> Model:
    """Load a Hub id, a folder, an RWKV `.pth`, a `.gguf`, a name under `model_dir`, or a server's URL.

    `state_dir` is where an RWKV model may keep the states of chats. docs/load-options.md lists the `options`.
    """
    return open_model(os.fspath(name), LoadOptions.parse(options), report, state_dir)


def open_model(name: str, options: LoadOptions, report: Report, state_dir: Path | None = None) -> Model:
    """Load a model with options that are already parsed."""
    disable_telemetry()
    with _load_errors(name):
        source = _find_source(name, options)
        if source.kind == "remote":
            return RemoteModel(public_name(name), Address(name, options.remote_key), options)
        files = _fetch_files(source, options, report)
        draft = _fetch_draft(options, report)
        adapters = [_fetch_adapter(each, options, report) for each in options.lora]
        report(Progress("loading"))
        model: Model
        if files.kind == "gguf" and (program := llama_server_for(files.path, options)):
            child = LlamaServer(program, files.path, options)
            model = RemoteModel(name, child.address, options, child)
        else:
            disk_bytes = int(options.state_cache_size * 1e9)
            states = (state_dir, disk_bytes) if state_dir and disk_bytes else None
            model = LocalModel(name, partial(load_backend, files, draft, options, adapters), options.ctx_size, states)
        model.revision, model.lora = revision(files.path), tuple(adapter.name for adapter in adapters)
        return model


def check_model(name: str, options: LoadOptions) -> None:
    """Raise the errors that can be found without loading it, for a model that is on this machine."""
    with _load_errors(name):
        path = _fetch_files(_find_source(name, options), options, lambda _: None).path
        preflight(options, path, size_on_disk(path))


def _find_source(name: str, options: LoadOptions) -> ModelSource:
    source = ModelSource.find(name, options.model_dir)
    options.require_suitable(source.kind)
    return source


def _fetch_files(source: ModelSource, options: LoadOptions, report: Report) -> ModelFiles:
    """Return a model's files, downloading them if they are missing and the model could run here."""
    path = source.path or fetch(source.name, report, options.trust_remote_code, partial(preflight, options))
    require_model(path)
    return ModelFiles(kind=source.kind, path=path)


def _fetch_draft(options: LoadOptions, report: Report) -> ModelFiles | None:
    if not options.draft_model or options.no_speculation:
        return None
    with draft_errors(public_name(options.draft_model)):
        source = ModelSource.find(options.draft_model, options.model_dir)
        if source.kind not in ("transformers", "rwkv"):
            raise ModelError("it must be a transformers model or an RWKV checkpoint.")
        return _fetch_files(source, draft_options(options), report)


def _fetch_adapter(name: str, options: LoadOptions, report: Report) -> Adapter:
    try:
        path = find_local(name, options.lora_dir or default_data_dir() / "loras")
        return Adapter.read(name, path or fetch(name, report))
    except (ModelError, InputError) as error:
        raise ModelError(f"the adapter {name} cannot be used: {error}") from error


@contextmanager
def _load_errors(name: str) -> Iterator[None]:
    """Turn any failure into a ModelError that names the model and the cause."""
    try:
        yield
    except Exception as error:
        _free_partial_load(error)
        kind = DraftError if isinstance(error, DraftError) else ModelError
        raise kind(f"Cannot load {public_name(name)}: {explain_failure(error)}") from error


def _free_partial_load(error: BaseException | None) -> None:
    """Free the weights that were loaded so far, which the traceback's frames would keep alive."""
    while error:
        clear_frames(error.__traceback__)
        error = error.__cause__
    give_back()
