"""The header: which model, and whether it is downloading, loading, ready or writing. Also the page's notices."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePath

from modules.errors import BusyError
from modules.models.remote.address import is_url, public_name
from modules.ui.shared.field_names import name_fields
from modules.ui.shared.following import Frame
from modules.ui.shared.widgets import answering, widget
from modules.workspace.workspace import Workspace


def build_header(workspace: Workspace) -> None:
    async def status(_: object = None) -> Frame:
        if await workspace.host.is_unreachable():
            return model_status(workspace) | {"state": "failed", "label": "unreachable"}
        return model_status(workspace)

    widget("header/header", [status, going_back(workspace)], elem_id="header")
    widget("header/notices", [], elem_id="notices")


def model_status(workspace: Workspace) -> Frame:
    host, last = workspace.host, workspace.launcher.last
    status = {"name": short_name(host.name), "detail": host.shown_name, "loads": host.loads}
    if model := host.model:
        detail = f"{host.shown_name}: {name_fields(model.description)}"
        return status | {"state": "ready", "label": "ready", "path": f"{model.path} path", "detail": detail}
    if not host.name:
        return status | {"state": "absent", "label": "no model", "previous": last and short_name(last)}
    if error := host.error:
        can_go_back = last and (host.loads or last != workspace.launcher.catalogue.identity(host.name))
        previous = short_name(last) if last and can_go_back else None
        return status | {"state": "failed", "label": "not loaded", "failure": name_fields(error), "previous": previous}
    progress = host.progress
    fraction = progress.done / progress.total if progress.total else None
    return status | {"state": progress.stage, "label": str(progress), "fraction": fraction}


def going_back(workspace: Workspace) -> Callable[..., Frame]:
    @answering
    def go_back(_: Frame) -> None:
        """Only while there is no model, so that a second click or a tab that is behind changes nothing."""
        with suppress(BusyError):
            if workspace.host.error:
                workspace.host.start_switch(workspace.launcher.last)

    return go_back


def short_name(name: str) -> str:
    return public_name(name).partition("://")[2].removesuffix("/v1") if is_url(name) else PurePath(name).name
