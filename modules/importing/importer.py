"""Take in one file of any kind. What has been taken in before is recognised, also after it was edited here."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from modules.chat.options import ChatOptions
from modules.content import DATA_SUFFIXES, SUFFIXES, Content, file_name
from modules.documents.documents import import_document
from modules.errors import InputError
from modules.files import File, as_text, lower_keys, yaml_bytes
from modules.importing.histories import is_history, read_history
from modules.importing.tavern_presets import is_tavern_preset, translate_preset
from modules.library.card_files import read_card, write_card
from modules.library.cards import is_card
from modules.library.characters import DEFAULT_CHARACTER
from modules.library.lorebooks import is_lorebook, read_lorebook
from modules.library.personas import Persona, read_persona
from modules.library.pictures import PICTURE_SUFFIXES, as_png
from modules.library.templates import is_template, read_template
from modules.presets import checked_preset, preset_values
from modules.settings import is_setting
from modules.store import Store


@dataclass(frozen=True)
class Imported:
    kind: str
    name: str
    is_new: bool = True
    note: str = ""
    """What of it was left out."""
    chat: int | None = None


class Importer:
    def __init__(self, store: Store, content: Content, character: str = DEFAULT_CHARACTER) -> None:
        """A history that does not say whose it is becomes the `character`'s."""
        self._store, self._content, self._character = store, content, character
        self._renamed: dict[tuple[str, str], str] = {}  # a chat must find the files that came with it

    def anything(self, file: File) -> Imported:
        if (reader := self._reader(file)) == self.character and file.suffix not in (".yaml", ".yml"):
            # A download can be called anything, and its chats know only the character's name.
            return self.character(file, by_own_name=True)
        return reader(file)

    def character(self, file: File, picture: File | None = None, by_own_name: bool = False) -> Imported:
        card, note = read_card(file), ""
        data, suffix = file.data, file.suffix if file.suffix in SUFFIXES["character"] else ".png"
        if picture and not card.picture:
            try:
                data, suffix = write_card(replace(card, picture=as_png(picture.data)), ".png"), ".png"
            except InputError:
                note = f"{picture.name} cannot be read, and is left out"
        name = card.text("name") if by_own_name else ""
        return replace(self._add("character", name or file.stem, suffix, data), note=note)

    def lorebook(self, file: File) -> Imported:
        read_lorebook(file)
        return self._add("lorebook", file.stem, ".json", file.data)

    def persona(self, file: File) -> Imported:
        return self.described_persona(read_persona(file))

    def described_persona(self, persona: Persona) -> Imported:
        return self._add("persona", persona.name, ".yaml", persona.to_bytes())

    def preset(self, file: File) -> Imported:
        values = preset_values(file)
        if is_tavern := is_tavern_preset(values):
            values = translate_preset(values)
        elif file.suffix != ".txt" and "repetition_penalty" in values:
            values = {"repetition_penalty_range": 1024} | values  # text-generation-webui's default, and not ours
        if not (known := {name: value for name, value in values.items() if is_setting(name)}):
            raise InputError(f"{file.name} has no settings that Tokenloom knows.")
        checked = checked_preset(known, file.name)
        plain = {name: list(value) if isinstance(value, tuple) else value for name, value in checked.items()}
        unknown = ", ".join(name for name in values if name not in known)
        note = "only its samplers are taken" if is_tavern else unknown and f"unknown settings are left out: {unknown}"
        return replace(self._add("preset", file.stem, ".yaml", yaml_bytes(plain)), note=note)

    def prompt(self, file: File) -> Imported:
        text = as_text(lower_keys(file.mapping()).get("content")) if file.suffix == ".json" else file.plain_text()
        if not text.strip():
            raise InputError(f"{file.name} is empty.")
        return self._add("prompt", file.stem, ".txt", text.encode())

    def notebook(self, file: File) -> Imported:
        key = _key("notebook", file.stem, file.data)
        with self._store.transaction():
            if is_new := not self._store.has(self._store.preference(key)):
                self._store.prefer(key, import_document(self._store, "notebook", file))
        return Imported("notebook", file.stem, is_new)

    def template(self, file: File) -> Imported:
        return self._add("template", file.stem, ".jinja", read_template(file).encode())

    def chat(self, file: File, character: str = "", changed: float | None = None) -> Imported:
        notes: list[str] = []
        transcript = read_history(file, notes, character, self._character)
        key, note = f"imported.chat.{transcript.fingerprint()}", "; ".join(dict.fromkeys(notes))
        transcript.character = self._name_here("character", transcript.character)
        given = transcript.options
        options: dict[str, Any] = {"lorebooks": [self._name_here("lorebook", name) for name in given.lorebooks]}
        if not given.persona and self._content.get("persona", persona := self._name_here("persona", given.user)):
            options["persona"] = persona
        transcript.options = ChatOptions.parse(given.model_dump() | options)
        with self._store.transaction():
            chat = self._store.preference(key)
            if is_new := not self._store.has(chat):
                self._store.prefer(key, chat := transcript.save(self._store, changed))
        return Imported("chat", self._store.conversation(chat).title, is_new, note, chat)

    def _reader(self, file: File) -> Callable[[File], Imported]:
        by_suffix: dict[str, Callable[[File], Imported]] = {".jsonl": self.chat, ".jinja": self.template}
        if file.suffix in by_suffix:
            return by_suffix[file.suffix]
        if file.suffix == ".txt":
            return self.preset if any(map(is_setting, _keys_of_lines(file))) else self.prompt
        if file.suffix in (".charx", *PICTURE_SUFFIXES):
            return self.character
        if file.suffix in DATA_SUFFIXES:
            values = lower_keys(file.mapping())
            if is_history(values):
                return self.chat
            if is_template(values):
                return self.template
            if is_lorebook(values):
                return self.lorebook
            if is_card(values):
                return self.character
            if is_tavern_preset(values) or any(map(is_setting, values)):
                return self.preset
            if "content" in values or "user_bio" in values:
                return self.prompt if "content" in values else self.persona
        raise InputError(f"{file.name} is not a character, chat, lorebook, preset, prompt or template.")

    def _add(self, kind: str, name: str, suffix: str, data: bytes) -> Imported:
        key = _key(kind, name, data)
        earlier = self._store.preference(key)
        path = self._content.get(kind, earlier or name)
        is_new = path is None or not (earlier or File.read(path).data == data)
        if path is None or is_new:
            path = self._content.add(kind, name, suffix, data)
            self._store.prefer(key, path.stem)
        self._renamed[kind, name] = path.stem
        return Imported(kind, path.stem, is_new)

    def _name_here(self, kind: str, name: str) -> str:
        if (kind, name) in self._renamed:
            return self._renamed[kind, name]
        is_cleaned = name and not self._content.get(kind, name) and self._content.get(kind, file_name(name))
        return file_name(name) if is_cleaned else name


def _key(kind: str, name: str, data: bytes) -> str:
    return f"imported.{kind}.{hashlib.sha256(name.encode(errors='replace') + data).hexdigest()}"


def _keys_of_lines(file: File) -> list[str]:
    return [line.partition("=")[0].strip().lower() for line in file.text().splitlines() if "=" in line]
