"""The Model tab's lists: each model with its size and whether it fits, and the LoRA adapters."""

from contextlib import suppress
from pathlib import Path
from typing import Final

from modules.backends.gguf_runner import llama_server_for
from modules.core.load_options import LoadOptions
from modules.core.memory import gpu_is_in_use, room_for_weights
from modules.errors import ModelError, UnsupportedError
from modules.model_manager.catalogue import base_of, is_downloaded
from modules.models.drafts.choice import NO_DRAFT
from modules.models.remote.address import is_url
from modules.models.stores.entry import Entry
from modules.ui.header.widget import short_name
from modules.ui.shared.following import Frame
from modules.weights.checkpoints.signatures import require_weights
from modules.weights.checkpoints.sizes import Footprint, footprint, size_on_disk
from modules.workspace.workspace import Workspace

_UNREADABLE: Final = (OSError, ValueError, KeyError, ModelError)


def list_models(workspace: Workspace) -> Frame:
    host, launcher, catalogue = workspace.host, workspace.launcher, workspace.launcher.catalogue
    entries = {catalogue.identity(entry.name): entry for entry in catalogue.models()}
    elsewhere = [name for name in launcher.known() if name not in entries and (is_url(name) or Path(name).exists())]
    entries |= {name: Entry(name, Path(name)) for name in elsewhere}
    current = catalogue.identity(host.name) if host.model else None
    room = room_for_weights(on_cpu=not gpu_is_in_use())
    if current in entries and not is_url(current):  # a switch frees the loaded model first
        room += _memory_held(entries[current].path, launcher.options(host.name))

    def row(identity: str, entry: Entry) -> Frame:
        options, kind = launcher.options(entry.name), catalogue.kind(entry.name)
        return {
            "name": entry.name,
            "title": entry.name if entry.origin == "Ollama" else short_name(entry.name),
            "kind": kind,
            "identity": identity,
            "from_hub": entry.origin == "hub",
            "program": entry.program,
            "is_downloaded": is_downloaded(entry),
            "is_elsewhere": identity in elsewhere,
            "options": _summary(options),
            **({} if kind == "remote" else _fit(entry, options, room)),
        }

    adapters = [
        {"name": each.name, "base": base_of(each), "from_hub": each.origin == "hub"} for each in catalogue.adapters()
    ]
    folders = {"model_dir": str(catalogue.model_dir), "lora_dir": str(catalogue.lora_dir)}
    rows = sorted((row(*item) for item in entries.items()), key=lambda row: row["title"].casefold())
    return {"models": rows, "adapters": adapters, **folders}


def _fit(entry: Entry, options: LoadOptions, room: int) -> Frame:
    path = entry.path
    with suppress(*_UNREADABLE):  # anything else that is wrong with a folder is reported when it is loaded
        try:
            if entry.problem:
                raise entry.problem
            require_weights(path)
            return {"size": size_on_disk(path), "fits_as": _footprint(path, options).smallest_loss(room)}
        except ModelError as error:
            return {"damage": str(error), "is_unsupported": isinstance(error, UnsupportedError)}
    return {}


def _footprint(path: Path, options: LoadOptions) -> Footprint:
    if llama_server_for(path, options):  # it keeps the weights as they are
        return Footprint(size_on_disk(path))
    return footprint(path, on_cpu=not gpu_is_in_use(), general_path=options.general_path)


def _memory_held(path: Path, options: LoadOptions) -> int:
    """Return the bytes that unloading a model frees. llama-server maps its file, which already counts as free."""
    with suppress(*_UNREADABLE):
        if not llama_server_for(path, options):
            return _footprint(path, options).size(options.weights)
    return 0


def _summary(options: LoadOptions) -> list[str]:
    """Return the options that make the most difference, in a few words each."""
    summary: list[str] = [] if options.weights == "exact" else [options.weights]
    if options.remote_model:
        summary.append(options.remote_model)
    summary += [f"LoRA {short_name(name)}" for name in options.lora]
    if options.draft_model == NO_DRAFT:
        summary.append("no draft model")
    elif options.draft_model:
        summary.append(f"draft {short_name(options.draft_model)}")
    if options.ctx_size:
        summary.append(f"context {options.ctx_size:,}")
    return summary
