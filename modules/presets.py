"""Presets: named files of settings. A request beats its preset, which beats the defaults."""

from collections.abc import Mapping
from typing import Any

from modules.content import Content, lower_keys, read_mapping
from modules.errors import InputError
from modules.settings import Settings, known_settings


def load_preset(name: str, content: Content | None = None) -> dict[str, Any]:
    """The settings that a preset names, checked and ready to pass to `generate_reply`."""
    path = (content or Content()).find("preset", name)
    values = known_settings(lower_keys(read_mapping(path)), path.name)
    try:
        return Settings.parse(values).model_dump(exclude_unset=True)
    except InputError as error:
        raise InputError(f"{path.name}: {error}") from None


def request_settings(request: Mapping[str, Any], content: Content, source: str) -> Settings:
    """Settings from a client, on top of the `preset` that they may name."""
    values = {name: value for name, value in request.items() if value is not None}
    preset = load_preset(name, content) if (name := values.pop("preset", None)) else {}
    return Settings.parse(preset | known_settings(values, source))
