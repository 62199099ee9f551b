"""Our own `gr.HTML` components. Python sends each a frame, its whole state, and its script sends back intents."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Final

import gradio as gr

STATIC: Final = Path(__file__).with_name("static")

# We check values ourselves, so that a message can name the setting.
EVENT: Final[dict[str, Any]] = {
    "api_visibility": "private",
    "concurrency_limit": None,
    "preprocess": False,
    "show_progress": "hidden",
    "trigger_mode": "multiple",
}
TYPING: Final[dict[str, Any]] = EVENT | {"trigger_mode": "always_last"}


def static(name: str) -> str:
    return (STATIC / name).read_text(encoding="utf-8")


def widget(markup: str, scripts: Sequence[str], functions: Sequence[Callable[..., Any]], **options: Any) -> gr.HTML:
    """The markup never changes, so Gradio leaves what the script draws alone."""
    return gr.HTML(
        html_template=static(markup),
        js_on_load="\n".join(map(static, scripts)),
        server_functions=list(functions),
        apply_default_css=False,
        **options,
    )
