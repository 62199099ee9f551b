"""Presets: named files of settings. A request beats its preset, which beats the defaults."""

import logging
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from modules.content import Content, lower_keys, read_mapping
from modules.errors import InputError
from modules.settings import Settings, is_setting, known_settings

logger = logging.getLogger(__name__)


def load_preset(name: str, content: Content | None = None) -> dict[str, Any]:
    """The settings that a preset names, checked and ready to pass to `generate_reply`."""
    path = (content or Content()).find("preset", name)
    values = known_settings(lower_keys(read_mapping(path)), path.name)
    try:
        return Settings.parse(values).model_dump(exclude_unset=True)
    except InputError as error:
        raise InputError(f"{path.name}: {error}") from None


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
