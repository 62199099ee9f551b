"""The Model tab: the loaded model and what it costs, the others on this machine, downloads and adapters."""

from collections.abc import Callable
from dataclasses import asdict

from modules.core.memory import gpu_is_in_use, gpu_memory, main_memory
from modules.errors import InputError
from modules.loader import add_suggested_draft
from modules.model_manager.downloads import Download, Downloads
from modules.model_manager.options import OptionValues, options_for, parse_model_options
from modules.model_manager.switcher import Switcher
from modules.models.remote.address import is_url, with_scheme
from modules.models.source import ModelSource
from modules.ui.header.widget import going_back, model_status, short_name
from modules.ui.models.form import option_fields
from modules.ui.models.listing import list_models
from modules.ui.shared.field_names import name_fields
from modules.ui.shared.following import Frame
from modules.ui.shared.widgets import answering, widget
from modules.weights.download.hub import hub_name
from modules.workspace.workspace import Workspace


def build_model_tab(workspace: Workspace) -> None:
    host, launcher, catalogue = workspace.host, workspace.launcher, workspace.launcher.catalogue

    def on_downloaded(name: str) -> None:
        host.dismiss_failure(name)
        if (model := host.model) and model.suggested_draft == name:
            add_suggested_draft(model, launcher.options(host.name))

    downloads = Downloads(workspace.store, catalogue.model_dir, launcher.server_options, on_downloaded)
    switcher = Switcher(host, launcher)
    removals = 0  # tells other tabs that their lists are out of date

    def model_name(intent: Frame) -> str:
        """Return the name of the model that an intent means."""
        if not (name := intent["name"].strip().strip('"')):  # Windows copies a path in quotes
            raise InputError("Name a model first.")
        if not ModelSource.find(name, catalogue.model_dir).entry:  # Ollama has names that look like links
            name = with_scheme(hub_name(name))
        return host.name if name == host.shown_name else name  # the browser has the loaded URL without its secrets

    def remove(name: str, action: Callable[[str], None]) -> None:
        nonlocal removals
        if host.name and not host.error:
            chosen = launcher.options(host.name)
            parts = [host.name, host.model.draft if host.model else chosen.draft_model, *chosen.lora]
            if catalogue.identity(name) in {catalogue.identity(part) for part in parts if part}:
                raise InputError(f"{name} is in use. Unload it first.")
        has_failed = catalogue.identity(name) == catalogue.identity(failed := host.name)
        action(name)
        downloads.forget(name)
        if has_failed:
            host.dismiss_failure(failed)
        removals += 1

    @answering
    def status(_: Frame) -> Frame:
        gpu, speed = gpu_memory() if gpu_is_in_use() else None, host.speed
        frame = {"switches": host.switches, "removals": removals} | model_status(workspace)
        frame |= {"model": host.shown_name, "memory": main_memory()._asdict()}
        if model := host.model:
            frame |= {"description": name_fields(model.description), "context": model.context_size, "lora": model.lora}
            frame |= {"loaded": catalogue.identity(host.name), "draft": model.suggested_draft}
        return frame | {
            "gpu": gpu and gpu._asdict(),
            "speed": {"now": speed.now(), "decode": speed.decode, "prompt": speed.prompt},
            "downloads": list(map(_download_row, downloads.all())),
        }

    @answering
    def listing(_: Frame) -> Frame:
        lists = list_models(workspace)
        downloads.drop_superseded({row["name"] for row in (*lists["models"], *lists["adapters"])})
        return lists

    @answering
    def options(intent: Frame) -> Frame:
        name = model_name(intent)
        values = asdict(launcher.options(name))
        shown = {each.name: "" if each.is_secret else values[each.name] for each in options_for(catalogue.kind(name))}
        draft = host.model.suggested_draft if host.model and name == host.name else None
        return {"title": short_name(name), "values": shown, "draft": draft}

    @answering
    def load(intent: Frame) -> None:
        name, changes = model_name(intent), _changes(intent)
        source = ModelSource.find(name, catalogue.model_dir)
        is_here = source.path or any(source.name == entry.name for entry in catalogue.models())
        if not (is_here or is_url(name) or name == host.name):  # a typo must not unload the model
            raise InputError(f"There is no file or folder {name}.")
        switcher.load(intent.get("seen"), name, changes)

    @answering
    def amend(intent: Frame) -> None:
        switcher.amend(intent.get("seen"), _changes(intent))

    @answering
    def unload(intent: Frame) -> None:
        switcher.amend(intent.get("seen"), None)

    @answering
    def cancel_load(intent: Frame) -> None:
        if intent.get("seen") == host.switches and host.is_loading:
            host.cancel_download()
            downloads.add_cancelled(host.progress)

    @answering
    def delete(intent: Frame) -> None:
        remove(intent["name"], launcher.delete)

    @answering
    def forget(intent: Frame) -> None:
        remove(intent["name"], launcher.forget)

    @answering
    def start_download(intent: Frame) -> None:
        downloads.start(intent["name"])

    @answering
    def cancel_download(intent: Frame) -> None:
        downloads.cancel(intent["name"])

    @answering
    def discard_download(intent: Frame) -> None:
        if host.is_loading and host.progress.source == intent["name"]:
            host.cancel_download()
        downloads.discard(intent["name"])

    functions = [status, listing, options, load, amend, unload, cancel_load, going_back(workspace), delete, forget]
    functions += [start_download, cancel_download, discard_download]
    widget("models/tab", functions, elem_id="models", value=option_fields())


def _changes(intent: Frame) -> OptionValues:
    return parse_model_options(intent.get("changes", {}), with_labels=True)


def _download_row(download: Download) -> Frame:
    return asdict(download) | {"error": download.error and name_fields(download.error)}
