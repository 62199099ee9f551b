"""The header: which model, and whether it is downloading, loading, ready or writing."""

from pathlib import PurePath
from typing import Any

from modules.host import ModelHost
from modules.ui.widgets import static, widget


def build_header(host: ModelHost) -> None:
    async def model_status(_: object = None) -> dict[str, Any]:
        status = {"name": PurePath(host.name).name, "detail": host.name}
        if host.model:
            path = "tuned path" if host.model.description.startswith("tuned") else "general path"
            detail = f"{host.name}: {host.model.description}"
            return status | {"state": "ready", "label": "ready", "path": path, "detail": detail}
        if host.error:
            return status | {"state": "failed", "label": "not loaded", "error": host.error}
        progress = host.progress
        fraction = progress.done / progress.total if progress.total else None
        return status | {"state": progress.stage, "label": str(progress), "fraction": fraction}

    widget(static("header.html"), ["header.js"], [model_status], elem_id="header")
