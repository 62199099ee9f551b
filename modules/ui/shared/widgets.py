"""The page's own components. A widget's script sends intents, and its server functions answer with frames to draw."""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Final

from anyio.to_thread import run_sync

from modules.errors import TokenloomError
from modules.storage.database import Store
from modules.ui.assets import read_markup
from modules.ui.gradio_adapter.components import add_component
from modules.ui.shared.field_names import name_fields

_OTHER_FOLDER: Final = "The server now uses another data folder. Reload the page. Your text stays in this browser."


def widget(module: str, functions: Sequence[Callable[..., Any]], elem_id: str = "", value: object = None) -> None:
    """Add the widget whose files are `module`.js and `module`.html, under modules/ui/.

    The browser calls the module's `start(widget, value)`, where `widget.server` has the `functions`.
    """
    spec = {"module": module, "markup": read_markup(f"{module}.html", elem_id), "id": elem_id, "value": value}
    add_component(spec, functions, elem_id or None)


def answering(function: Callable[[dict[str, Any]], dict[str, Any] | None]) -> Callable[..., dict[str, Any]]:
    """Wrap a server function, so that its refusal reaches the script as `error`."""

    @wraps(function)
    def answer(intent: dict[str, Any]) -> dict[str, Any]:
        try:
            return function(intent) or {}
        except TokenloomError as error:
            return {"error": name_fields(str(error))}

    return answer


def within_folder(store: Store, functions: Sequence[Callable[..., Any]]) -> list[Callable[..., Any]]:
    """Wrap server functions to refuse a tab that was opened on another data folder, where its ids mean other things."""

    def guarded(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        async def answer(intent: dict[str, Any]) -> Any:
            if intent.get("folder", store.folder_id) != store.folder_id:
                return {"error": _OTHER_FOLDER}
            return await (function(intent) if inspect.iscoroutinefunction(function) else run_sync(function, intent))

        return answer

    return list(map(guarded, functions))
