"""Our own `gr.HTML` components. Their scripts send intents, and Python answers with frames to draw."""

import inspect
import re
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, Final

import gradio as gr
from anyio.to_thread import run_sync

from modules.errors import TokenloomError
from modules.storage.database import Store
from modules.ui.shared.field_names import name_fields

STATIC: Final = Path(__file__).parents[1]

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


_LOOM: Final = "shared/following loom/alternatives loom/receipt"
_BEFORE: Final = {
    "chat/options": "shared/options_form",
    "chat/tab": f"{_LOOM} chat/transcript chat/drafts chat/composer chat/preview",
    "header/header": "gradio_adapter/leftover_timer",
    "library/tab": "library/editor",
    "models/tab": "models/options models/listing",
    "notebook/options": "shared/options_form",
    "notebook/tab": f"{_LOOM} notebook/pieces notebook/saving notebook/views",
    "settings/presets": "settings/compare",
    "settings/sampler_plot": "settings/visible",
    "settings/stop_bench": "settings/visible",
}


def widget(module: str, functions: Sequence[Callable[..., Any]], **options: Any) -> gr.HTML:
    """Add the widget whose script and markup are `module`.js and .html, under modules/ui/."""
    markup = static(f"{module}.html").replace("{id}", options.get("elem_id", ""))
    markup = re.sub(r'<slot name="(.+?)"></slot>', lambda slot: static(slot[1]), markup)
    scripts = [f"{name}.js" for name in ("shared/common", *_BEFORE.get(module, "").split(), module)]
    return gr.HTML(
        html_template=markup,
        js_on_load="\n".join(map(static, scripts)),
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
