"""Presets: named files of settings. A request beats its preset, which beats the defaults."""

import logging
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from modules.core.files import File, lower_keys, yaml_bytes
from modules.core.settings import PRESET_TOPICS, Settings, controls, is_setting, known_settings
from modules.errors import InputError
from modules.storage.content import Content

logger = logging.getLogger(__name__)


def load_preset(name: str, content: Content | None = None) -> dict[str, Any]:
    """The settings that a preset names, checked and ready to pass to `generate_reply`."""
    file = File.read((content or Content()).find("preset", name))
    return checked_preset(known_settings(preset_values(file), file.name), file.name)


def save_preset(name: str, settings: Settings, names: Iterable[str], content: Content) -> str:
    """Write the named settings. Returns the name, as a file can have it.

    Picking a preset resets the samplers that it leaves out and keeps the page's other settings, so only those others
    are written at their defaults.
    """
    always = {name for name, control in controls().items() if control.topic not in PRESET_TOPICS}
    if settings.is_on("repetition_penalty"):  # where the range is left out, other tools and our importer assume 1,024
        always.add("repetition_penalty_range")
    written = {each for each in names if each in always or settings.is_on(each)}
    data = yaml_bytes(settings.model_dump(mode="json", include=written))
    # By the name as it was typed, because `a/b` and `a b` have one file name.
    save = content.replace if content.get("preset", name.strip()) else content.add
    return save("preset", name.strip(), ".yaml", data).stem


def preset_values(file: File) -> dict[str, Any]:
    return _read_lines(file) if file.suffix == ".txt" else lower_keys(file.mapping())


def checked_preset(values: Mapping[str, Any], source: str) -> dict[str, Any]:
    """The settings that it names. A null turns off one whose default is None, such as `json_schema`."""
    off = {name: None for name, field in Settings.model_fields.items() if name in values and field.default is None}
    try:
        return off | Settings.parse(values).model_dump(exclude_unset=True)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def is_preset_text(text: str) -> bool:
    """Whether a `.txt` file is a preset. Prose has colons too, so with those every line must be a setting."""
    lines = [_split_line(line) for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#")]
    signs = [line[1] for line in lines if line and is_setting(line[0])]
    return "=" in signs or 0 < len(signs) == len(lines)


def _split_line(line: str) -> tuple[str, str, str] | None:
    """The key, the sign and the value of `top_p=0.9` or `top_p: 0.9`."""
    found = re.match(r"([^=:#]*)([=:])(.*)", line.strip().rstrip(","))
    return (found[1].strip().strip("'\"").lower(), found[2], found[3].strip().strip("'\"")) if found else None


def _read_lines(file: File) -> dict[str, Any]:
    """The `key=value` lines of text-generation-webui's first presets, which also had a top-k of their own."""
    pairs = filter(None, map(_split_line, file.text().splitlines()))
    values: dict[str, Any] = {key: value for key, _, value in pairs}
    values.pop("tokens", None)
    if not values:
        raise InputError(f"{file.name} should hold lines such as `temperature=0.7`.")
    return {"top_k": 50} | {key: None if value == "None" else value for key, value in values.items()}


def request_settings(
    request: Mapping[str, Any], content: Content, defaults: Mapping[str, Any] | None = None
) -> Settings:
    """Settings from a client, on top of the `preset` that they may name. Clients send keys meant for other servers."""
    values = {name: value for name, value in request.items() if value is not None}
    preset = load_preset(name, content) if (name := values.pop("preset", None)) else {}
    for name in values:
        if not is_setting(name):
            _warn_once(name[:80])
    return Settings.parse({**(defaults or {}), **preset, **{name: values[name] for name in filter(is_setting, values)}})


@lru_cache(maxsize=1024)
def _warn_once(name: str) -> None:
    logger.warning("Ignoring the unknown setting %r in requests.", name)
