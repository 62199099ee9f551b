"""The settings as the page has them: as a user types them, on top of a preset, and remembered."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from modules.core.files import File
from modules.core.settings import CONSTRAINTS, PRESET_TOPICS, Settings, controls
from modules.core.stop_field import format_stop_field
from modules.errors import InputError
from modules.filters.grammars import compile_grammar
from modules.models.remote.address import is_url
from modules.presets import load_preset, preset_values, save_preset
from modules.workspace.workspace import Workspace


class PageSettings:
    """They are remembered separately for RWKV, remote and other models, which want different values."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._content, self._store = workspace, workspace.content, workspace.store
        self._controls = controls()
        self._samplers = [name for name, control in self._controls.items() if control.topic in PRESET_TOPICS]

    @property
    def family(self) -> str:
        """Named after the preset that suits it. It changes only once another model has loaded."""
        host = self._workspace.host
        if is_url(model := (host.loads and self._workspace.launcher.last) or host.name):
            return "Plain"
        return "RWKV" if re.search(r"\.pth$|rwkv(?!.*\.gguf$)", model, re.IGNORECASE) else "Balanced"

    def presets(self) -> list[str]:
        return list(self._content.listing("preset"))

    def values(self) -> dict[str, Any]:
        neutral = _as_typed(Settings())
        first = {name: neutral[name] for name in self._controls} | {"preset": self.family}
        if self._store.preference(self._key("preset")) is None:
            first |= self._preset_values(self.family)
        values = {name: self._store.preference(self._key(name), value) for name, value in first.items()}
        return values | {"family": self.family} | ({} if values["preset"] in self.presets() else {"preset": None})

    def read(self, shown: Mapping[str, Any], preset: str | None = None) -> Settings:
        """From the values that a tab shows, as if a `preset` were picked. The preset adds what has no control."""
        if shown.get("family", self.family) != self.family:  # the tab has yet to learn of another kind of model
            shown = {}
        values = shown if shown.keys() >= {"preset", *self._controls} else self.values() | dict(shown)
        if preset:
            values = {**values, **self._preset_values(preset), "preset": preset}
        return _parse(self._named(values["preset"]) | {name: values[name] for name in self._controls} | {"n": 1})

    def remember(self, name: str, value: Any) -> None:
        """A mistake raises. A schema or a grammar is kept even then, as it takes long to write."""
        if self._controls[name].topic != CONSTRAINTS:
            _parse({name: value})
        self._store.prefer(self._key(name), value)
        for constraint in _parse({name: value}).constraints.items():
            compile_grammar(*constraint)

    def apply_preset(self, preset: str) -> dict[str, Any]:
        values = self._preset_values(preset) | {"preset": preset}
        with self._store.transaction():
            for name, value in values.items():
                self._store.prefer(self._key(name), value)
        return values

    def save_as_preset(self, name: str, shown: Mapping[str, Any], everything: bool) -> str:
        """The samplers, also two that only a preset's file can set. The result becomes the preset."""
        names = Settings.model_fields if everything else [*self._samplers, "early_stopping", "logit_bias"]
        name = save_preset(name, self.read(shown), names, self._content)
        self.apply_preset(name)
        return name

    def with_extras(self) -> list[str]:
        """Return the presets that hold more than samplers, such as stops."""
        extras, found = self._controls.keys() - set(self._samplers), []
        for name, path in self._content.listing("preset").items():
            with suppress(InputError):  # a broken one says so when it is picked
                if extras & preset_values(File.read(path)).keys():
                    found.append(name)
        return found

    def follow_rename(self, name: str, new_name: str) -> None:
        if self._store.preference(self._key("preset")) == name:
            self._store.prefer(self._key("preset"), new_name)

    def _named(self, preset: str | None) -> dict[str, Any]:
        return load_preset(preset, self._content) if preset in self.presets() else {}

    def _key(self, name: str) -> str:
        """One for each setting, so that two tabs do not undo each other's changes."""
        return f"settings.{self.family}.{name}"

    def _preset_values(self, preset: str) -> dict[str, Any]:
        """A preset resets the samplers that it leaves out, and keeps other settings, such as the stops."""
        named = load_preset(preset, self._content)
        values = _as_typed(Settings.parse(named))
        return {name: values[name] for name in self._controls if name in named or name in self._samplers}


def _parse(values: Mapping[str, Any]) -> Settings:
    return Settings.parse({name: None if _is_unset(name, value) else value for name, value in values.items()})


def is_number(name: str) -> bool:
    return Settings.model_fields[name].annotation in (int, float)


def _is_unset(name: str, value: object) -> bool:
    is_blank = isinstance(value, str) and not value.strip()
    return is_blank and (is_number(name) or name in ("choices", "grammar_string"))


def _as_typed(settings: Settings) -> dict[str, Any]:
    schema = "" if settings.json_schema is None else json.dumps(settings.json_schema, indent=1, ensure_ascii=False)
    return settings.as_fields() | {"json_schema": schema, "choices": format_stop_field(settings.choices or ())}
