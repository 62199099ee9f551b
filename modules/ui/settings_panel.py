"""The settings sidebar, made from the settings model."""

import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Final

import gradio as gr

from modules.errors import InputError, TokenloomError
from modules.presets import load_preset
from modules.remote.address import is_url
from modules.settings import PRESET_TOPICS, Settings, controls
from modules.ui.widgets import EVENT, TYPING, static
from modules.workspace import Workspace

_LARGEST_IN_JAVASCRIPT: Final = 2**53


class SettingsPanel:
    """What the user sets is remembered, separately for RWKV, remote and other models, which want different values."""

    def __init__(self, workspace: Workspace, page: gr.Blocks, build_more: Callable[[], object]) -> None:
        """`build_more` adds controls under the prominent ones."""
        self._content, self._store = workspace.content, workspace.store
        self._first_preset = _suitable_preset(workspace.host.name)
        self._controls, self._schemas = controls(), Settings.model_json_schema()["properties"]
        self._fields: dict[str, Any] = {}
        values = self._values()

        self._preset = gr.Dropdown(self._presets(), value=values["preset"], label="Preset", filterable=False)
        self._add_fields(values, topic=None)
        build_more()
        for topic in dict.fromkeys(control.topic for control in self._controls.values() if not control.prominent):
            with gr.Accordion(topic, open=False):
                self._add_fields(values, topic)

        named = {"preset": self._preset, **self._fields}
        inputs = list(named.values())
        page.load(self._restore, None, inputs, **EVENT).then(None, inputs, js=_publishing(list(named)), **EVENT)
        for name, field in named.items():
            field.change(None, field, js=_publishing([name]), **EVENT)
        # `select` misses a choice made with the keyboard, and `input` also fires when the focus merely leaves.
        self._preset.select(self._apply_preset, self._preset, inputs, **EVENT)
        self._preset.input(self._apply_new_preset, self._preset, inputs, **EVENT)
        for name, field in self._fields.items():
            field.change(partial(self._remember, name), field, field, **TYPING)

    def read(self, shown: Mapping[str, Any]) -> Settings:
        """From the values that a tab shows. Settings that have no control come from the preset."""
        values = shown if shown.keys() >= {"preset", *self._fields} else self._values() | dict(shown)
        named = load_preset(values["preset"], self._content) if values["preset"] in self._presets() else {}
        return self._parse(named | {name: values[name] for name in self._fields} | {"n": 1})

    def _parse(self, values: Mapping[str, Any]) -> Settings:
        emptied = {name: None for name, value in values.items() if value == "" and self._is_number(name)}
        try:
            return Settings.parse({**values, **emptied})
        except InputError as error:
            names = "|".join(name for name in self._controls if name in values)
            labelled = re.sub(
                rf"\b({names})(?=:| should)", lambda m: f"{self._controls[m[0]].label} ({m[0]})", str(error)
            )
            raise InputError(labelled) from None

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
        if self._is_number(name) and schema.get("maximum", 0) < _LARGEST_IN_JAVASCRIPT:
            return gr.Number(**common)
        return gr.Textbox(**common, max_lines=4)

    def _is_number(self, name: str) -> bool:
        return self._schemas[name].get("type") in ("integer", "number")

    def _help(self, name: str) -> str:
        return " ".join(self._schemas[name]["description"].split())

    def _presets(self) -> list[str]:
        return list(self._content.listing("preset"))

    def _key(self, name: str) -> str:
        """One for each setting, so that two tabs do not undo each other's changes."""
        return f"settings.{self._first_preset}.{name}"

    def _values(self) -> dict[str, Any]:
        first = Settings().as_fields() | {"preset": self._first_preset}
        if self._store.preference(self._key("preset")) is None:
            first |= self._preset_values(self._first_preset)
        values = {name: self._store.preference(self._key(name), value) for name, value in first.items()}
        return values | ({} if values["preset"] in self._presets() else {"preset": None})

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
        return {self._preset: gr.skip()} if preset == self._values()["preset"] else self._apply_preset(preset)

    def _apply_preset(self, preset: str) -> dict[Any, Any]:
        try:
            values = self._preset_values(preset)
            with self._store.transaction():
                for name, value in (values | {"preset": preset}).items():
                    self._store.prefer(self._key(name), value)
        except TokenloomError as error:
            return {self._preset: gr.update(value=self._values()["preset"], **_marked(error))}
        return {self._preset: gr.update(info="", elem_classes=[])} | {
            self._fields[name]: value for name, value in values.items()
        }

    def _remember(self, name: str, value: Any) -> Any:
        try:
            self._parse({name: value})
            self._store.prefer(self._key(name), value)
        except TokenloomError as error:
            return gr.update(**_marked(error))
        return gr.update(info=self._help(name), elem_classes=[])


def _publishing(names: list[str]) -> str:
    return f"(...values) => {{ ({static('settings.js')})({json.dumps(names)}, values) }}"


def _suitable_preset(model: str) -> str:
    if is_url(model):
        return "Plain"
    return "RWKV" if re.search(r"\.pth$|rwkv(?!.*\.gguf$)", model, re.IGNORECASE) else "Balanced"


def _marked(error: TokenloomError) -> dict[str, Any]:
    """The mistake takes the place of a field's help. Gradio escapes that, but would make a link of `[a](b)`."""
    return {"info": str(error).replace("](", "] ("), "elem_classes": ["invalid"]}
