"""The Model tab's lists: each model with its size and whether it fits, and the LoRA adapters."""

from contextlib import suppress
from pathlib import Path
from typing import Final

from modules.core.memory import gpu_is_in_use, room_for_weights
from modules.errors import ModelError
from modules.model_manager.catalogue import Entry, base_of
from modules.models.remote.address import is_url
from modules.ui.header.widget import short_name
from modules.ui.shared.following import Frame
from modules.weights.checkpoints.local import llama_server_for
from modules.weights.checkpoints.signatures import require_weights
from modules.weights.checkpoints.sizes import Footprint, footprint, size_on_disk
from modules.workspace.workspace import Workspace

_UNREADABLE: Final = (OSError, ValueError, KeyError, ModelError)


def list_models(workspace: Workspace) -> Frame:
    host, launcher, catalogue = workspace.host, workspace.launcher, workspace.launcher.catalogue
    entries = {catalogue.identity(entry.name): entry for entry in catalogue.models()}
    elsewhere = [name for name in launcher.known() if name not in entries and (is_url(name) or Path(name).exists())]
    entries |= {name: Entry(name, Path(name), from_hub=False) for name in elsewhere}
    current = catalogue.identity(host.name) if host.model else None
    room = room_for_weights(on_cpu=not gpu_is_in_use())
    if current in entries and host.model and host.model.vocabulary:  # a switch frees it first
        with suppress(*_UNREADABLE):
            loaded = launcher.options(host.name)
            room += _footprint(entries[current].path, loaded).size(loaded.get("weights", "exact"))

    def row(identity: str, entry: Entry) -> Frame:
        options = {name: value for name, value in launcher.options(entry.name).items() if name != "remote_key"}
        about = {"name": entry.name, "title": short_name(entry.name), "kind": catalogue.kind(entry.name)}
        about_use = {
            "identity": identity,
            "from_hub": entry.from_hub,
            "is_downloaded": entry.is_downloaded,
            "is_elsewhere": identity in elsewhere,
        }
        fit = {} if is_url(identity) else _fit(entry.path, options, room)
        return about | about_use | {"options": _summary(options)} | fit

    adapters = [{"name": each.name, "base": base_of(each), "from_hub": each.from_hub} for each in catalogue.adapters()]
    folders = {"model_dir": str(catalogue.model_dir), "lora_dir": str(catalogue.lora_dir)}
    return {"models": [row(*item) for item in entries.items()], "adapters": adapters, **folders}


def _fit(path: Path, options: Frame, room: int) -> Frame:
    with suppress(*_UNREADABLE):  # anything else that is wrong with a folder is reported when it is loaded
        try:
            require_weights(path)
            return {"size": size_on_disk(path), "fits_as": _footprint(path, options).smallest_loss(room)}
        except ModelError as error:
            return {"damage": str(error)}
    return {}


def _footprint(path: Path, options: Frame) -> Footprint:
    if llama_server_for(path, options.get("general_path", False)):  # it keeps the weights as they are
        return Footprint(size_on_disk(path))
    return footprint(path, on_cpu=not gpu_is_in_use())


def _summary(options: Frame) -> list[str]:
    """Those that make the most difference."""
    summary = [options.get("weights") != "exact" and options.get("weights"), options.get("remote_model")]
    summary += [f"LoRA {short_name(str(name))}" for name in options.get("lora", ())]
    summary += [(draft := options.get("draft_model")) and f"draft {short_name(draft)}"]
    summary += [(size := options.get("ctx_size")) and f"context {size:,}"]
    return [str(part) for part in summary if part]
