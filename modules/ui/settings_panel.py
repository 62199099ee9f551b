"""The settings sidebar, made from the settings model."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import gradio as gr

from modules.errors import TokenloomError
from modules.presets import load_preset
from modules.settings import PRESET_TOPICS, Control, Settings, controls
from modules.ui.widgets import EVENT, TYPING
from modules.workspace import Workspace


class SettingsPanel:
    """What the user sets is remembered, separately for RWKV and for other models, which want different values."""

    def __init__(self, workspace: Workspace, page: gr.Blocks) -> None:
        self._content, self._store = workspace.content, workspace.store
        self._first_preset = "RWKV" if workspace.host.name.endswith(".pth") else "Balanced"
        self._preference = f"settings.{self._first_preset}"
        self._controls = controls()
        self._fields: dict[str, Any] = {}
        values = self._values()

        self._preset = gr.Dropdown(self._presets(), value=values["preset"], label="Preset", filterable=False)
        self._add_fields(values, topic=None)
        self._problem = gr.HTML(elem_id="settings-problem", apply_default_css=False)
        for topic in dict.fromkeys(control.topic for control in self._controls.values() if not control.prominent):
            with gr.Accordion(topic, open=False):
                self._add_fields(values, topic)

        self.inputs = list(self._fields.values())
        page.load(self._restore, None, [self._preset, *self.inputs], **EVENT)
        # `select` misses a choice made with the keyboard, and `input` also fires when the focus merely leaves.
        self._preset.select(self._apply_preset, self._preset, [self._problem, *self.inputs], **EVENT)
        self._preset.input(self._apply_new_preset, self._preset, [self._problem, *self.inputs], **EVENT)
        changes = [field.change for field in self.inputs]
        gr.on(
            changes,
            self._remember,
            [self._preset, *self.inputs],
            self._problem,
            **TYPING,
        )

    def read(self, values: Sequence[Any]) -> Settings:
        """The settings in an event's inputs."""
        return Settings.parse(dict(zip(self._fields, values, strict=True)))

    def _add_fields(self, values: Mapping[str, Any], topic: str | None) -> None:
        for name, control in self._controls.items():
            if (None if control.prominent else control.topic) == topic:
                self._fields[name] = _field(name, control, values[name])

    def _presets(self) -> list[str]:
        return list(self._content.listing("preset"))

    def _values(self) -> dict[str, Any]:
        saved = self._store.preference(self._preference)
        saved = saved or {"preset": self._first_preset} | self._preset_values(self._first_preset)
        return Settings().as_fields() | saved | ({} if saved["preset"] in self._presets() else {"preset": None})

    def _preset_values(self, preset: str) -> dict[str, Any]:
        """A preset resets the samplers that it leaves out, and keeps other settings, such as the stops."""
        named = load_preset(preset, self._content)
        values = Settings.parse(named).as_fields()
        controls = self._controls.items()
        return {name: values[name] for name, control in controls if name in named or control.topic in PRESET_TOPICS}

    def _restore(self) -> list[Any]:
        values = self._values()
        return [gr.update(choices=self._presets(), value=values["preset"]), *(values[name] for name in self._fields)]

    def _apply_new_preset(self, preset: str) -> dict[Any, Any]:
        return {self._problem: gr.skip()} if preset == self._values()["preset"] else self._apply_preset(preset)

    def _apply_preset(self, preset: str) -> dict[Any, Any]:
        try:
            values = self._preset_values(preset)
            self._store.prefer(self._preference, self._values() | values | {"preset": preset})
        except TokenloomError as error:
            return {self._problem: _alert(error)}
        return {self._problem: ""} | {self._fields[name]: value for name, value in values.items()}

    def _remember(self, preset: str, *values: Any) -> str:
        try:
            self.read(values)
            given = {name: value for name, value in zip(self._fields, values, strict=True) if value is not None}
            self._store.prefer(self._preference, given | {"preset": preset})
        except TokenloomError as error:
            return _alert(error)
        return ""


def _field(name: str, control: Control, value: Any) -> Any:
    schema = Settings.model_json_schema()["properties"][name]
    common = {"value": value, "label": control.label, "info": " ".join(schema["description"].split()), "elem_id": name}
    if schema.get("type") == "boolean":
        return gr.Checkbox(**common)
    if control.step:
        return gr.Slider(schema["minimum"], schema["maximum"], step=control.step, buttons=[], **common)
    if schema.get("type") in ("integer", "number"):
        return gr.Number(**common)
    return gr.Textbox(**common, max_lines=4)


def _alert(error: TokenloomError) -> str:
    return f'<p class="problem" role="alert">{escape(str(error))}</p>'
