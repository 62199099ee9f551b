"""The one path from a name and options to a Model. torch and transformers are imported only when a model loads.

The options are parsed, `ModelSource` says what the name means, missing files are downloaded, and then a remote
server, llama-server or our own engine runs the model.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from traceback import clear_frames
from typing import Final

from modules.backends.gguf_runner import llama_server_for
from modules.backends.load_errors import DraftError, draft_errors, explain_failure
from modules.backends.loading import ModelFiles, add_draft, draft_options
from modules.backends.preflight import preflight, require_model
from modules.core.load_options import LoadOptions
from modules.core.memory import give_back
from modules.engine.disk_cache import DiskSpace
from modules.errors import InputError, ModelError
from modules.models.drafts.choice import AUTOMATIC, NO_DRAFT, DraftChoice
from modules.models.drafts.known import is_known_draft
from modules.models.drafts.loading import Draft, DraftedLoad
from modules.models.local import LocalModel
from modules.models.model import Model
from modules.models.remote.address import Address, public_name
from modules.models.remote.llama_server import LlamaServer
from modules.models.remote.model import RemoteModel
from modules.models.source import ModelSource, kind_of
from modules.models.stores.go_templates import jinja_template
from modules.storage.content import default_data_dir
from modules.weights.checkpoints.adapters import Adapter
from modules.weights.checkpoints.local import find_local, revision
from modules.weights.checkpoints.sizes import size_on_disk
from modules.weights.download.hub import disable_telemetry, fetch
from modules.weights.download.progress import Progress, Report

logger = logging.getLogger(__name__)

DRAFT_ADVICE: Final = "A draft model would make it faster. To download one and use it, add --draft-model {}"


def load_model(
    name: str | os.PathLike[str], *, state_dir: Path | None = None, report: Report = lambda _: None, **options: object
) -> Model:
    """Load a Hub id, a folder, an RWKV `.pth`, a `.gguf`, a name under `model_dir` or in a store, or a URL.

    `state_dir` is where the disk cache may keep what the model has read. docs/load-options.md lists the `options`.
    """
    return open_model(os.fspath(name), LoadOptions.parse(options), report, state_dir)


def open_model(name: str, options: LoadOptions, report: Report, state_dir: Path | None = None) -> Model:
    """Load a model with options that are already parsed."""
    disable_telemetry()
    stages = set[str]()

    def record(progress: Progress) -> None:
        stages.add(progress.stage)
        report(progress)

    with _load_errors(name):
        wants_default_draft, options = _read_draft_option(options)
        source = _find_source(name, options)
        if source.kind == "remote":
            return RemoteModel(public_name(name), Address(name, options.remote_key), options)
        if source.entry or (source.name != name.removeprefix("hf.co/") and not source.path):
            logger.info("Found %s in %s's store.", source.name, source.entry.origin if source.entry else "Hugging Face")
        files = _fetch_files(source, options, record)
        files = files._replace(chat_template=jinja_template(source.entry) if source.entry else None)
        choice = DraftChoice(files.path, options) if wants_default_draft else None
        if choice and "downloading" in stages and _download_draft(choice, report):
            choice = DraftChoice(files.path, options)
        draft = _default_draft(choice) if choice else _fetch_draft(options, report)
        adapters = [_fetch_adapter(each, options, report) for each in options.lora]
        report(Progress("loading"))
        model = _start(name, DraftedLoad(files, draft, options, adapters), state_dir)
        model.revision, model.lora = revision(files.path), tuple(adapter.name for adapter in adapters)
        if choice and model.capabilities.speculation and not draft and (suggested := choice.to_download()):
            model.suggested_draft = suggested
            logger.info("%s", DRAFT_ADVICE.format(suggested))
        return model


def add_suggested_draft(model: Model, options: LoadOptions) -> None:
    """Give a running model the draft model that it lacked, now that it is here. Replies pause while that loads."""
    options = replace(options, draft_model=model.suggested_draft, trust_remote_code=False)
    try:
        if draft := _fetch_draft(options, lambda _: None):
            model.add_draft(draft.name, lambda backend, tokenizer: add_draft(backend, tokenizer, draft.files, options))
    except ModelError as error:
        logger.warning("Going on without a draft model: %s", error)


def check_model(name: str, options: LoadOptions) -> None:
    """Raise the errors that can be found without loading it, for a model that is on this machine."""
    with _load_errors(name):
        path = _fetch_files(_find_source(name, _read_draft_option(options)[1]), options, lambda _: None).path
        preflight(options, path, size_on_disk(path))


def _start(name: str, load: DraftedLoad, state_dir: Path | None) -> Model:
    files, options = load.files, load.options
    if files.kind == "gguf" and (program := llama_server_for(files.path, options)):
        child = LlamaServer(program, files.path, options, files.chat_template)
        return RemoteModel(name, child.address, options, child)
    disk_bytes = int(options.state_cache_size * 1e9)
    disk = DiskSpace(state_dir, disk_bytes, options.keep_api_prompts) if state_dir and disk_bytes else None
    model = LocalModel(name, load, options.ctx_size, disk)
    model.draft = load.draft.name if load.draft else None
    return model


def _read_draft_option(options: LoadOptions) -> tuple[bool, LoadOptions]:
    """Return whether the default draft model is wanted, and options in which `draft_model` is a model or None."""
    keyword = (options.draft_model or AUTOMATIC).lower()
    return keyword == AUTOMATIC, replace(options, draft_model=None) if keyword in (AUTOMATIC, NO_DRAFT) else options


def _find_source(name: str, options: LoadOptions) -> ModelSource:
    source = ModelSource.find(name, options.model_dir)
    options.require_suitable(source.kind)
    return source


def _fetch_files(source: ModelSource, options: LoadOptions, report: Report) -> ModelFiles:
    """Return a model's files, downloading them if they are missing and the model could run here."""

    def check(path: Path, size: int) -> None:
        options.require_suitable(kind_of(path))  # a repository's name does not tell that it holds GGUF files
        preflight(options, path, size)

    if source.entry and source.entry.problem:
        raise source.entry.problem
    path = source.path or fetch(source.name, report, options.trust_remote_code, check)
    require_model(path)
    return ModelFiles(kind=kind_of(path), path=path)


def _fetch_draft(options: LoadOptions, report: Report) -> Draft | None:
    """Return the draft model that the options name. One that we suggest may never run code."""
    if not (name := options.draft_model) or options.no_speculation:
        return None
    with draft_errors(public_name(name)):
        source = ModelSource.find(name, options.model_dir)
        if source.kind == "remote":
            raise ModelError("it must be on this machine, and not on a server.")
        may_run_code = options.trust_remote_code and not is_known_draft(name)
        own = draft_options(replace(options, trust_remote_code=may_run_code))
        return Draft(name, _fetch_files(source, own, report), may_run_code=may_run_code)


def _default_draft(choice: DraftChoice) -> Draft | None:
    if not (entry := choice.best_here()):
        return None
    return Draft(entry.name, ModelFiles(kind=kind_of(entry.path), path=entry.path), is_default=True)


def _download_draft(choice: DraftChoice, report: Report) -> bool:
    """Fetch the draft model for a model that has just been downloaded. Returns whether one arrived."""
    if not (name := choice.to_download()):
        return False
    logger.info("Also downloading its draft model, %s: the same text, usually sooner.", name)
    try:
        fetch(name, report)
    except ModelError as error:
        logger.warning("Cannot download the draft model %s: %s Going on without it.", name, error)
        return False
    return True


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
