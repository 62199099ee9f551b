"""The settings sidebar, made from the settings model."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Final

import gradio as gr

from modules.errors import TokenloomError
from modules.settings import Settings, controls
from modules.ui.page_settings import PageSettings, is_number
from modules.ui.preset_tools import build_preset_tools
from modules.ui.sampler_plot import build_sampler_plot
from modules.ui.stop_bench import build_stop_bench
from modules.ui.widgets import EVENT, TYPING, static
from modules.workspace import Workspace

_LARGEST_IN_JAVASCRIPT: Final = 2**53


class SettingsPanel:
    def __init__(self, workspace: Workspace, page: gr.Blocks, build_more: Callable[[], object]) -> None:
        """`build_more` adds controls under the prominent ones."""
        self._settings = PageSettings(workspace)
        self.read = self._settings.read
        self._controls, self._schemas = controls(), Settings.model_json_schema()["properties"]
        self._fields: dict[str, Any] = {}
        values = self._settings.values()

        tools = build_preset_tools(workspace, self._settings)
        self._preset = gr.Dropdown(self._settings.presets(), value=values["preset"], label="Preset", filterable=False)
        self._add_fields(values, topic=None)
        build_stop_bench(workspace, self._settings)
        build_more()
        build_sampler_plot(workspace, self._settings)
        for topic in dict.fromkeys(control.topic for control in self._controls.values() if not control.prominent):
            with gr.Accordion(topic, open=False, elem_id=f"{topic.lower().replace(' ', '-')}-settings"):
                self._add_fields(values, topic)

        named = {"preset": self._preset, **self._fields}
        inputs = list(named.values())
        for event in (page.load, tools.change):
            event(self._restore, None, inputs, **EVENT).then(None, inputs, js=_publishing(list(named)), **EVENT)
        tools.input(self._preset_list, None, self._preset, **EVENT)
        for name, field in named.items():
            field.change(None, field, js=_publishing([name]), **EVENT)
        # `select` misses a choice made with the keyboard, and `input` also fires when the focus merely leaves.
        self._preset.select(self._apply_preset, self._preset, inputs, **EVENT)
        self._preset.input(self._apply_new_preset, self._preset, inputs, **EVENT)
        for name, field in self._fields.items():
            field.change(partial(self._remember, name), field, field, **TYPING)

    def _add_fields(self, values: Mapping[str, Any], topic: str | None) -> None:
        for name, control in self._controls.items():
            if (None if control.prominent else control.topic) == topic:
                self._fields[name] = self._field(name, values[name])

    def _field(self, name: str, value: Any) -> Any:
        schema, control = self._schemas[name], self._controls[name]
        common = {"value": value, "label": control.label, "info": self._help(name), "elem_id": name}
        if schema.get("type") == "boolean":
            return gr.Checkbox(**common)
        if control.step:
            return gr.Slider(schema["minimum"], schema["maximum"], step=control.step, buttons=[], **common)
        if is_number(name) and schema.get("maximum", 0) < _LARGEST_IN_JAVASCRIPT:
            return gr.Number(**common)
        return gr.Textbox(**common, max_lines=12 if control.example else 4, placeholder=control.example or None)

    def _help(self, name: str) -> str:
        return " ".join(self._schemas[name]["description"].split())

    def _preset_list(self) -> Any:
        return gr.update(choices=self._settings.presets(), value=self._settings.values()["preset"])

    def _restore(self) -> list[Any]:
        values = self._settings.values()
        return [self._preset_list(), *(values[name] for name in self._fields)]

    def _apply_new_preset(self, preset: str | None) -> dict[Any, Any]:
        is_new = preset and preset != self._settings.values()["preset"]
        return self._apply_preset(preset) if preset and is_new else {self._preset: gr.skip()}

    def _apply_preset(self, preset: str) -> dict[Any, Any]:
        try:
            values = self._settings.apply_preset(preset)
        except TokenloomError as error:
            return {self._preset: gr.update(value=self._settings.values()["preset"], **_marked(error))}
        return {self._preset: gr.update(info="", elem_classes=[])} | {
            self._fields[name]: value for name, value in values.items()
        }

    def _remember(self, name: str, value: Any) -> Any:
        try:
            self._settings.remember(name, value)
        except TokenloomError as error:
            return gr.update(**_marked(error))
        return gr.update(info=self._help(name), elem_classes=[])


def _publishing(names: list[str]) -> str:
    return f"(...values) => {{ ({static('settings.js')})({json.dumps(names)}, values) }}"


def _marked(error: TokenloomError) -> dict[str, Any]:
    """The mistake takes the place of a field's help. Gradio escapes that, but would make a link of `[a](b)`."""
    return {"info": str(error).replace("](", "] ("), "elem_classes": ["invalid"]}
