"""From a model's name to a Model. torch and transformers are imported only when a model is loaded."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from traceback import clear_frames
from typing import Any

from modules.backends.loading import DraftError, blaming_the_draft, explain_failure, load_backend, require_model
from modules.backends.preflight import preflight
from modules.core.load_options import LoadOptions
from modules.core.memory import give_back
from modules.errors import InputError, ModelError
from modules.models.local import LocalModel
from modules.models.model import Model
from modules.models.remote.address import Address, is_url, public_name
from modules.models.remote.llama_server import LlamaServer
from modules.models.remote.model import RemoteModel
from modules.storage.content import default_data_dir
from modules.weights.checkpoints.adapters import Adapter
from modules.weights.checkpoints.local import find_local, is_gguf, llama_server_for, revision
from modules.weights.checkpoints.sizes import size_on_disk
from modules.weights.download.hub import fetch, keep_private
from modules.weights.download.progress import Progress, Report

logger = logging.getLogger(__name__)


def load_model(
    name: str | os.PathLike[str],
    *,
    model_dir: Path | None = None,
    lora_dir: Path | None = None,
    state_dir: Path | None = None,
    report: Report = lambda _: None,
    **options: Any,
) -> Model:
    """Load a Hub id, a folder, an RWKV `.pth`, a `.gguf`, a name under `model_dir`, or a server's URL.

    `state_dir` is where an RWKV model may keep the states of chats. `options` are those of LoadOptions.
    """
    name, chosen = os.fspath(name), LoadOptions.parse(options)
    keep_private()
    with _explained(name):
        if is_url(name):
            _refuse_engine_options(chosen, "a remote server")
            return RemoteModel(public_name(name), Address(name, chosen.remote_key), chosen)
        path = _find_model(name, chosen, model_dir, report)
        draft = _find_draft(chosen, model_dir, report)
        adapters = [_find_adapter(str(each), lora_dir, report) for each in chosen.lora]
        report(Progress("loading"))
        states = (state_dir, int(chosen.state_cache_size * 1e9)) if state_dir and chosen.state_cache_size else None
        model: Model
        if is_gguf(path) and (child := _llama_server(path, chosen)):
            model = RemoteModel(name, child.address, chosen, child)
        else:
            model = LocalModel(name, partial(load_backend, path, draft, chosen, adapters), chosen.ctx_size, states)
        model.revision, model.lora = revision(path), tuple(adapter.name for adapter in adapters)
        return model


def check_model(name: str, *, model_dir: Path | None = None, **options: Any) -> None:
    """Raise what can be told without loading a model that is on this machine."""
    chosen = LoadOptions.parse(options)
    with _explained(name):
        path = _find_model(name, chosen, model_dir, lambda _: None)
        preflight(chosen, path, size_on_disk(path))


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _let_go(error)
        kind = DraftError if isinstance(error, DraftError) else ModelError
        raise kind(f"Cannot load {public_name(name)}: {explain_failure(error)}") from error


def _find_model(name: str, options: LoadOptions, model_dir: Path | None, report: Report) -> Path:
    """Download it if need be, unless it could not run."""
    path = find_local(name, model_dir)
    if is_gguf(path) if path else name.endswith(".gguf"):
        _refuse_engine_options(options, "a GGUF file")
    path = path or fetch(name, report, options.trust_remote_code, partial(preflight, options))
    require_model(path)
    return path


def _refuse_engine_options(options: LoadOptions, kind: str) -> None:
    for option in ("weights", "cache_type", "draft_model", "lora"):
        if getattr(options, option) != getattr(LoadOptions, option):
            raise ModelError(f"--{option.replace('_', '-')} does not apply to {kind}.")


def _find_draft(options: LoadOptions, model_dir: Path | None, report: Report) -> Path | None:
    if not options.draft_model or options.no_speculation:
        return None
    name = os.fspath(options.draft_model)
    with blaming_the_draft(public_name(name)):
        if is_url(name) or name.endswith(".gguf"):
            raise ModelError("it must be a transformers model or an RWKV checkpoint.")
        its_own = LoadOptions(cpu=options.cpu, trust_remote_code=options.trust_remote_code)
        return _find_model(name, its_own, model_dir, report)


def _find_adapter(name: str, lora_dir: Path | None, report: Report) -> Adapter:
    try:
        return Adapter.read(name, find_local(name, lora_dir or default_data_dir() / "loras") or fetch(name, report))
    except (ModelError, InputError) as error:
        raise ModelError(f"the adapter {name} cannot be used: {error}") from error


def _llama_server(path: Path, options: LoadOptions) -> LlamaServer | None:
    if program := llama_server_for(path, options.general_path):
        return LlamaServer(program, path, options)
    if options.general_path:
        return None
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
