"""Our own `gr.HTML` components. Their scripts send intents, and Python answers with frames to draw."""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, Final

import gradio as gr
from anyio.to_thread import run_sync

from modules.errors import TokenloomError
from modules.storage.database import Store
from modules.ui.shared.field_names import name_fields

STATIC: Final = Path(__file__).parents[1] / "static"

# We check values ourselves, so that a message can name the setting. And nothing is queued: Gradio's browser client
# loses the answer to an event that joins the queue just as another one ends.
EVENT: Final[dict[str, Any]] = {
    "api_visibility": "private",
    "preprocess": False,
    "queue": False,
    "show_progress": "hidden",
    "trigger_mode": "multiple",
}
_OTHER_FOLDER: Final = "The server now uses another data folder. Reload the page. Your text stays in this browser."


def static(name: str) -> str:
    return (STATIC / name).read_text(encoding="utf-8")


def widget(markup: str, scripts: Sequence[str], functions: Sequence[Callable[..., Any]], **options: Any) -> gr.HTML:
    """The markup never changes, so Gradio leaves what the script draws alone."""
    return gr.HTML(
        html_template=markup,
        js_on_load="\n".join(map(static, ["common.js", *scripts])),
        server_functions=list(functions),
        apply_default_css=False,
        elem_classes="loom",
        **options,
    )


def answering(function: Callable[[dict[str, Any]], dict[str, Any] | None]) -> Callable[..., dict[str, Any]]:
    """A server function whose refusal reaches the script as `error`."""

    @wraps(function)
    def answer(intent: dict[str, Any]) -> dict[str, Any]:
        try:
            return function(intent) or {}
        except TokenloomError as error:
            return {"error": name_fields(str(error))}

    return answer


def within_folder(store: Store, functions: Sequence[Callable[..., Any]]) -> list[Callable[..., Any]]:
    """Server functions that refuse a tab which was opened on another data folder, where its ids mean other things."""

    def guarded(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        async def answer(intent: dict[str, Any]) -> Any:
            if intent.get("folder", store.folder_id) != store.folder_id:
                return {"error": _OTHER_FOLDER}
            return await (function(intent) if inspect.iscoroutinefunction(function) else run_sync(function, intent))

        return answer

    return list(map(guarded, functions))
