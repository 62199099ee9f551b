"""Characters: `characters/NAME.yaml`, `.yml` or `.json`, with `name`, `greeting`, `context` and `your_name`."""

import re
from dataclasses import dataclass
from typing import Final

import yaml

from modules.content import Content, lower_keys, read_mapping
from modules.errors import InputError

DEFAULT_USER: Final = "You"
_FIELDS: Final = ("name", "greeting", "context", "example_dialogue", "your_name")
_MACRO: Final = re.compile(r"(?P<character>\{\{char\}\}|<bot>)|\{\{user\}\}|<user>", re.IGNORECASE)


class _TextLoader(yaml.SafeLoader):
    """Every field is text, also a name such as `No` or `007`."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        start: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(":null")]
        for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


@dataclass(frozen=True)
class Character:
    """A character as one user meets it, with the placeholders for both names filled in."""

    name: str
    user: str
    greeting: str
    context: str


def load_character(name: str, content: Content, user: str = "") -> Character:
    path = content.find("character", name)
    data = lower_keys(read_mapping(path, _TextLoader))
    if not data.keys() & {"greeting", "context"} and not data.keys() <= {*_FIELDS}:
        raise InputError(f"{path.name} is not in a format that Tokenloom reads: it has no `context` or `greeting`.")
    fields = {}
    for field in _FIELDS:
        if isinstance(value := data.get(field), dict | list):
            raise InputError(f"{path.name}: `{field}` should be text. Put it in quotes.")
        fields[field] = "" if value is None else str(value).replace("\r\n", "\n").strip()
    speaker = " ".join(fields["name"].split()) or path.stem
    user = " ".join((user.strip() or fields["your_name"]).split()) or DEFAULT_USER

    def fill(text: str) -> str:
        return _MACRO.sub(lambda macro: speaker if macro["character"] else user, text)

    context = "\n\n".join(filter(None, (fields["context"], fields["example_dialogue"])))
    return Character(speaker, user, fill(fields["greeting"]), fill(context))
