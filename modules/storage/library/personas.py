"""Who the user is in a chat: `personas/NAME.yaml`, with `name` and `description`."""

from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

from modules.core.files import File, TextLoader, as_text, lower_keys, yaml_bytes
from modules.errors import InputError
from modules.storage.content import Content, shown_name
from modules.storage.library.cards import is_card


class Persona(NamedTuple):
    name: str
    description: str = ""

    def to_bytes(self) -> bytes:
        return yaml_bytes(self._asdict())


def read_persona(file: File) -> Persona:
    values = lower_keys(file.mapping(TextLoader))
    description = values.get("description") or values.get("user_bio")
    return Persona(as_text(values.get("name")).strip() or file.stem, as_text(description).strip())


def is_persona(file: File, values: dict[str, Any]) -> bool:
    """Whether it is text-generation-webui's or ours. As JSON, a name and a description alone are a V1 card."""
    is_ours = file.suffix != ".json" and values.keys() == set(Persona._fields)
    return is_ours or ("user_bio" in values and not is_card(values))


def persona_titles(content: Content) -> dict[str, str]:
    """Return what lists call each persona, by its file's name. Namesakes are told apart by that."""
    titles = {}
    for stem, path in content.listing("persona").items():
        titles[stem] = stem
        with suppress(InputError):
            titles[stem] = shown_name(stem, read_persona(File.read(path)).name)
    uses = Counter(titles.values())
    return {stem: title if uses[title] == 1 or title == stem else f"{title} ({stem})" for stem, title in titles.items()}
