"""A character card. Every older form is read as a V2 card, and keys that we do not know stay where they are."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Final, Self

from modules.core.files import as_list, as_mapping, as_text, lower_keys
from modules.errors import InputError

DEFAULT_CHARACTER: Final = "Assistant"
V2: Final = {"spec": "chara_card_v2", "spec_version": "2.0"}
V3: Final = {"spec": "chara_card_v3", "spec_version": "3.0"}
_PROMPTED: Final = ("description", "personality", "scenario", "first_mes", "mes_example")
TEXTS: Final = ("name", *_PROMPTED, "system_prompt", "post_history_instructions")
NOTES: Final = ("creator_notes", "creator", "character_version")
_OLDER_NAMES: Final = {
    "context": "description",  # text-generation-webui
    "greeting": "first_mes",
    "example_dialogue": "mes_example",
    "char_name": "name",  # Pygmalion
    "char_persona": "description",
    "char_greeting": "first_mes",
    "world_scenario": "scenario",
}


@dataclass(frozen=True)
class Card:
    document: dict[str, Any]
    picture: bytes | None = None
    assets: Mapping[str, bytes] = field(default_factory=dict)
    """The other files of a CHARX, by their path in it."""

    @property
    def data(self) -> dict[str, Any]:
        return as_mapping(self.document["data"])

    @property
    def extensions(self) -> dict[str, Any]:
        return as_mapping(self.data.get("extensions"))

    def text(self, key: str) -> str:
        return as_text(self.data.get(key)).strip()

    def texts(self, key: str) -> list[str]:
        value = self.data.get(key)
        return list(filter(None, (as_text(item).strip() for item in as_list(value) or [value])))

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """Return a changed copy. SillyTavern repeats the V1 fields beside `data`, so those change too."""
        repeated = {key: value for key, value in changes.items() if key in self.document and key in TEXTS}
        return replace(self, document=self.document | repeated | {"data": self.data | dict(changes)})


def blank_card() -> Card:
    empty: dict[str, Any] = dict.fromkeys((*TEXTS, *NOTES), "") | {
        "alternate_greetings": [],
        "tags": [],
        "extensions": {},
    }
    return Card(V2 | {"data": empty})


def is_card(values: dict[str, Any]) -> bool:
    keys = lower_keys(as_mapping(values.get("data")) or values).keys()
    return bool(keys & {*_PROMPTED, *_OLDER_NAMES}) or str(values.get("spec")).startswith("chara_card")


def parse_card(values: dict[str, Any], source: str, fallback_name: str) -> Card:
    if not values:
        raise InputError(f"{source} is empty.")
    if not is_card(values) and not lower_keys(values).keys() <= {"name", "your_name"}:
        raise InputError(f"{source} is not a character: it has no `description`, `first_mes`, `context` or `greeting`.")
    if "spec" in values and not isinstance(values.get("data"), dict) and not values.keys() & set(_PROMPTED):
        raise InputError(f"{source} is a character card without its `data`.")
    if isinstance(values.get("data"), dict):
        card = Card(V2 | values | {"data": _respelled(values["data"])})
    else:
        card = Card(V2 | {"data": blank_card().data | _modernised(_respelled(values))})
    for key in ("name", *_PROMPTED):
        if isinstance(card.data.get(key), dict | list) and card.data[key]:
            written = next((old for old, new in _OLDER_NAMES.items() if new == key and old in values), key)
            raise InputError(f"{source}: `{written}` should be text. Put it in quotes.")
    return card if card.text("name") else card.changed({"name": fallback_name})


def _respelled(values: dict[str, Any]) -> dict[str, Any]:
    known = {*blank_card().data, *_OLDER_NAMES, "your_name", "nickname", "character_book"}
    return {(plain if (plain := str(key).strip().lower()) in known else key): value for key, value in values.items()}


def _modernised(values: dict[str, Any]) -> dict[str, Any]:
    if persona := as_text(values.get("char_persona")).strip():
        values = values | {"char_persona": f"{{{{char}}}}'s Persona: {persona}"}
    for old, new in _OLDER_NAMES.items():
        if old in values and not values.get(new):
            values = {key: value for key, value in values.items() if key != old} | {new: values[old] or ""}
    return values
