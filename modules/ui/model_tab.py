"""The Model tab: the loaded model and what it costs, the others on this machine, downloads and adapters."""

from dataclasses import asdict
from functools import partial

from modules.checkpoints.hub import hub_name
from modules.checkpoints.local import find_local
from modules.errors import InputError
from modules.management.downloads import Downloads
from modules.management.drafts import known_draft
from modules.management.options import OFFERED, ModelOptions, checked_options
from modules.memory import gpu_is_in_use, gpu_memory, main_memory
from modules.remote.address import is_url
from modules.ui.following import Frame
from modules.ui.header import going_back, model_status, short_name
from modules.ui.model_list import list_models
from modules.ui.widgets import answering, static, widget
from modules.workspace import Workspace


def build_model_tab(workspace: Workspace) -> None:
    host, launcher, catalogue = workspace.host, workspace.launcher, workspace.launcher.catalogue
    downloads = Downloads(workspace.store, catalogue.model_dir, launcher.machine.get("trust_remote_code", False))

    def named(intent: Frame) -> str:
        """The browser knows the host's own model only without its secrets."""
        if not (name := hub_name(intent["name"])):
            raise InputError("Name a model first.")
        return host.name if name == host.shown_name else name

    @answering
    def status(_: Frame) -> Frame:
        gpu, speed = gpu_memory() if gpu_is_in_use() else None, host.speed
        frame = model_status(workspace) | {"model": host.shown_name, "memory": main_memory()._asdict()}
        if model := host.model:
            frame |= {"description": model.description, "context": model.context_size, "lora": model.lora}
            if model.path == "tuned" and not launcher.options(host.name).get("draft_model"):
                frame["draft"] = known_draft(host.name)
        return frame | {
            "gpu": gpu and gpu._asdict(),
            "speed": {"now": speed.now(), "decode": speed.decode, "prompt": speed.prompt},
            "downloads": [asdict(download) for download in downloads.all()],
        }

    @answering
    def listing(_: Frame) -> Frame:
        return list_models(workspace)

    @answering
    def options(intent: Frame) -> Frame:
        name = named(intent)
        offered, values = OFFERED[catalogue.kind(name)], ModelOptions().model_dump() | launcher.options(name)
        shown = {option: values[option] for option in offered} | ({"remote_key": ""} if "remote_key" in offered else {})
        return {"title": short_name(name), "values": shown, "draft": known_draft(name)}

    @answering
    def load(intent: Frame) -> None:
        name, changes = named(intent), checked_options(intent.get("changes", {}))
        is_here = find_local(name, catalogue.model_dir) or any(name == entry.name for entry in catalogue.models())
        if not (is_here or is_url(name) or name == host.name):  # a slip of the keys must not unload the model
            raise InputError(f"There is no file or folder {name}.")
        host.start_switch(name, partial(launcher.load, changes=changes))

    @answering
    def unload(_: Frame) -> None:
        host.start_switch(None)

    @answering
    def cancel_load(_: Frame) -> None:
        host.cancel_download()

    @answering
    def delete(intent: Frame) -> None:
        if not host.error and intent["name"] in (host.name, *(host.model.lora if host.model else ())):
            raise InputError(f"{intent['name']} is in use. Unload it first.")
        catalogue.delete(intent["name"])
        launcher.forget(intent["name"])

    @answering
    def forget(intent: Frame) -> None:
        launcher.forget(intent["name"])

    @answering
    def start_download(intent: Frame) -> None:
        downloads.start(intent["name"])

    @answering
    def cancel_download(intent: Frame) -> None:
        downloads.cancel(intent["name"])

    @answering
    def discard_download(intent: Frame) -> None:
        downloads.discard(intent["name"])

    functions = [status, listing, options, load, unload, cancel_load, going_back(workspace), delete, forget]
    functions += [start_download, cancel_download, discard_download]
    markup = static("models.html") + static("model-options.html")
    scripts = ["model-options.js", "model-lists.js", "models.js"]
    widget(markup, scripts, functions, elem_id="models")
