"""Who the user is in a chat: `personas/NAME.yaml`, with `name` and `description`."""

from typing import NamedTuple

from modules.files import File, TextLoader, as_text, lower_keys, yaml_bytes


class Persona(NamedTuple):
    name: str
    description: str = ""

    def to_bytes(self) -> bytes:
        return yaml_bytes(self._asdict())


def read_persona(file: File) -> Persona:
    values = lower_keys(file.mapping(TextLoader))
    description = values.get("description") or values.get("user_bio")
    return Persona(as_text(values.get("name")).strip() or file.stem, as_text(description).strip())
