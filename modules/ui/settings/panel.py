"""The settings sidebar, made from the settings model."""

from collections.abc import Callable
from typing import Any, Final

import gradio as gr

from modules.core.settings import Control, Settings, controls
from modules.ui.settings.presets import build_preset_tools
from modules.ui.settings.sampler_plot import build_sampler_plot
from modules.ui.settings.stop_bench import build_stop_bench
from modules.ui.settings.values import PageSettings, is_number
from modules.ui.shared.following import Frame
from modules.ui.shared.widgets import answering, widget
from modules.workspace.workspace import Workspace

_LARGEST_IN_JAVASCRIPT: Final = 2**53


def build_settings_panel(workspace: Workspace, settings: PageSettings, build_more: Callable[[], object]) -> None:
    """`build_more` adds controls under the prominent ones.

    The fields are our own. Gradio's reach a script a moment late, and write their first values over what is typed.
    """

    @answering
    def remember(intent: Frame) -> None:
        settings.remember(intent["name"], intent["value"])

    schemas = Settings.model_json_schema()["properties"]
    topics: dict[str | None, list[Frame]] = {}
    for name, control in controls().items():
        topics.setdefault(None if control.prominent else control.topic, []).append(_field(name, control, schemas[name]))

    def add_fields(fields: list[Frame]) -> None:
        widget("settings/fields", [remember], value=fields)

    build_preset_tools(workspace, settings)
    add_fields(topics.pop(None))
    build_stop_bench(workspace, settings)
    build_more()
    build_sampler_plot(workspace, settings)
    for topic, fields in topics.items():
        with gr.Accordion(topic, open=False, elem_id=f"{topic}-settings".lower().replace(" ", "-")):
            add_fields(fields)


def _field(name: str, control: Control, schema: dict[str, Any]) -> Frame:
    if schema.get("type") == "boolean":
        kind = "switch"
    elif control.step:
        kind = "slider"
    else:
        kind = "number" if is_number(name) and schema.get("maximum", 0) < _LARGEST_IN_JAVASCRIPT else "text"
    return {
        "name": name,
        "kind": kind,
        "label": control.label,
        "help": " ".join(schema["description"].split()),
        "example": control.example,
        "range": {"min": schema["minimum"], "max": schema["maximum"], "step": control.step} if control.step else {},
    }
