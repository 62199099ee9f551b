"""The header: which model, and whether it is downloading, loading, ready or writing. Also the page's notices."""

from pathlib import PurePath
from typing import Any

from modules.host import ModelHost
from modules.ui.widgets import static, widget


def build_header(host: ModelHost) -> None:
    async def model_status(_: object = None) -> dict[str, Any]:
        status = {"name": PurePath(host.shown_name).name, "detail": host.shown_name}
        if host.model:
            path = f"{host.model.description.split()[0].rstrip(':,')} path"  # tuned, general or remote
            detail = f"{host.shown_name}: {host.model.description}"
            return status | {"state": "ready", "label": "ready", "path": path, "detail": detail}
        if host.error:
            return status | {"state": "failed", "label": "not loaded", "error": host.error}
        progress = host.progress
        fraction = progress.done / progress.total if progress.total else None
        return status | {"state": progress.stage, "label": str(progress), "fraction": fraction}

    widget(static("header.html"), ["header.js"], [model_status], elem_id="header")
    widget(static("notices.html"), ["notices.js"], [], elem_id="notices")
