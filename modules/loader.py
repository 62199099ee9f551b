"""From a model's name to a Model. torch and transformers are imported only when a model is loaded."""

import logging
import os
import shutil
from functools import partial
from pathlib import Path
from traceback import clear_frames
from typing import Any

from modules.backends.loading import DraftError, blaming_the_draft, explain_failure, load_backend
from modules.checkpoints.adapters import Adapter
from modules.checkpoints.hub import Progress, Report, fetch, keep_private
from modules.checkpoints.local import find_local, is_gguf, revision
from modules.content import default_data_dir
from modules.errors import InputError, ModelError
from modules.load_options import LoadOptions
from modules.memory import give_back
from modules.model import AnyModel, Model
from modules.remote.address import Address, is_url, public_name
from modules.remote.llama_server import LlamaServer
from modules.remote.model import RemoteModel

logger = logging.getLogger(__name__)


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
    name, chosen = os.fspath(name), LoadOptions.parse(options)
    keep_private()
    try:
        if is_url(name):
            _refuse_engine_options(chosen, "a remote server")
            return RemoteModel(public_name(name), Address(name, chosen.remote_key), chosen)
        path = find_local(name, model_dir) or fetch(name, report, chosen.trust_remote_code)
        if is_gguf(path):
            _refuse_engine_options(chosen, "a GGUF file")
        draft = _find_draft(chosen, model_dir, report)
        adapters = [_find_adapter(str(each), lora_dir, report) for each in chosen.lora]
        report(Progress("loading"))
        states = (state_dir, int(chosen.state_cache_size * 1e9)) if state_dir and chosen.state_cache_size else None
        model: AnyModel
        if is_gguf(path) and (child := _llama_server(path, chosen)):
            model = RemoteModel(name, child.address, chosen, child)
        else:
            model = Model(name, partial(load_backend, path, draft, chosen, adapters), chosen.ctx_size, states)
        model.revision, model.lora = revision(path), tuple(adapter.name for adapter in adapters)
        return model
    except Exception as error:
        _let_go(error)
        kind = DraftError if isinstance(error, DraftError) else ModelError
        raise kind(f"Cannot load {public_name(name)}: {explain_failure(error)}") from error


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
        return find_local(name, model_dir) or fetch(name, report, options.trust_remote_code)


def _find_adapter(name: str, lora_dir: Path | None, report: Report) -> Adapter:
    try:
        return Adapter.read(name, find_local(name, lora_dir or default_data_dir() / "loras") or fetch(name, report))
    except (ModelError, InputError) as error:
        raise ModelError(f"the adapter {name} cannot be used: {error}") from error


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
