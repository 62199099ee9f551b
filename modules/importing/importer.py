"""Take in one file of any kind. What has been taken in before is recognised, also after it was edited here."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Final

from modules.core.files import File, as_text, json_bytes, lower_keys, yaml_bytes
from modules.core.settings import is_setting
from modules.errors import InputError
from modules.importing.histories import is_history, read_history
from modules.importing.links import Key, Links
from modules.importing.source import Source
from modules.importing.tavern_presets import is_tavern_preset, translate_preset, untranslated
from modules.notebook.documents import import_document
from modules.presets import checked_preset, is_preset_text, preset_values
from modules.storage.content import DATA_SUFFIXES, SUFFIXES, Content
from modules.storage.database import Store
from modules.storage.library.card_files import read_card, write_card
from modules.storage.library.card_lore import embedded_book
from modules.storage.library.cards import DEFAULT_CHARACTER, is_card
from modules.storage.library.lorebooks import is_lorebook, read_lorebook, with_defaults
from modules.storage.library.personas import Persona, is_persona, read_persona
from modules.storage.library.pictures import PICTURE_SUFFIXES, as_png
from modules.storage.library.templates import is_template, read_template

_NOT_IN_TEMPLATES: Final = ("system_prompt", "user_alignment_message")  # of SillyTavern's instruct presets


@dataclass(frozen=True)
class Imported:
    kind: str
    name: str
    is_new: bool = True
    note: str = ""
    """What of it was left out."""
    chat: int | None = None


class DeletedError(InputError):
    """A folder's file was imported before, and the user has deleted it since."""

    def __init__(self) -> None:
        super().__init__("it was imported before, and has been deleted or renamed here since")


class Importer:
    def __init__(
        self, store: Store, content: Content, character: str = DEFAULT_CHARACTER, source: Source | None = None
    ) -> None:
        """A history that does not say whose it is becomes the `character`'s.

        With a `source`, the files are a whole folder's, and what was deleted here stays deleted. Without, the user
        has picked each file, and gets it back.
        """
        self._store, self._content, self._character, self._source = store, content, character, source
        self._links = Links(store, content, source)
        self._lore_defaults = (source or Source()).lore_defaults

    def for_folder(self, source: Source) -> "Importer":
        return Importer(self._store, self._content, self._character, source)

    def anything(self, file: File) -> Imported:
        if (reader := self._reader(file)) == self.character and file.suffix not in (".yaml", ".yml"):
            # A download can be called anything, and its chats know only the character's name.
            return self.character(file, by_own_name=True)
        return reader(file)

    def character(self, file: File, picture: File | None = None, by_own_name: bool = False) -> Imported:
        card, notes = read_card(file), list[str]()
        data, suffix = file.data, file.suffix if file.suffix in SUFFIXES["character"] else ".png"
        if picture and not card.picture:
            try:
                card = replace(card, picture=as_png(picture.data))
                data, suffix = write_card(card, ".png"), ".png"
            except InputError:
                notes.append(f"{picture.name} cannot be read, and is left out")
        own_name, stored = card.text("name"), self._links.link_card(card, notes)
        if embedded_book(stored).entries:
            book = with_defaults(stored.data["character_book"], self._lore_defaults)
            stored = stored.changed({"character_book": book})
        adapted = None
        if stored != card:
            adapted = write_card(stored, suffix := ".json" if suffix in DATA_SUFFIXES else suffix)
        identities: dict[Key, str] = {"character": file.stem, "character name": own_name}
        added = self._add("character", own_name if by_own_name else file.stem, suffix, data, adapted, identities)
        return replace(added, note="; ".join(notes) if added.is_new else "")

    def lorebook(self, file: File) -> Imported:
        read_lorebook(file)
        adapted = json_bytes(with_defaults(file.mapping(), self._lore_defaults))
        added = self._add("lorebook", file.stem, ".json", file.data, adapted, {"lorebook": file.stem})
        if self._source and file.stem in self._source.chat_worlds():
            return replace(added, note="it is on only in the imported chats that had it. Tick it in a new chat")
        return added

    def persona(self, file: File) -> Imported:
        return self.described_persona(read_persona(file), file.name)

    def described_persona(self, persona: Persona, identity: str) -> Imported:
        identities: dict[Key, str] = {"persona": identity, "persona name": persona.name}
        return self._add("persona", persona.name, ".yaml", persona.to_bytes(), identities=identities)

    def preset(self, file: File) -> Imported:
        values = preset_values(file)
        if is_tavern := is_tavern_preset(values):
            left_out, values = untranslated(values), translate_preset(values)
        elif file.suffix != ".txt" and "repetition_penalty" in values:
            values = {"repetition_penalty_range": 1024} | values  # text-generation-webui's default, and not ours
        if not (known := {name: value for name, value in values.items() if is_setting(name)}):
            raise InputError(f"{file.name} has no settings that Tokenloom knows.")
        checked = checked_preset(known, file.name)
        plain = {name: list(value) if isinstance(value, tuple) else value for name, value in checked.items()}
        unknown = ", ".join(name for name in values if name not in known)
        note = f"unknown settings are left out: {unknown}" if unknown else ""
        if is_tavern:
            note = "only its samplers are taken" + (f", without {', '.join(left_out)}" if left_out else "")
        return replace(self._add("preset", file.stem, ".yaml", yaml_bytes(plain)), note=note)

    def prompt(self, file: File) -> Imported:
        text = as_text(lower_keys(file.mapping()).get("content")) if file.suffix == ".json" else file.plain_text()
        if not text.strip():
            raise InputError(f"{file.name} is empty.")
        return self._add("prompt", file.stem, ".txt", text.encode())

    def notebook(self, file: File) -> Imported:
        key = _key("notebook", file.stem, file.data)
        with self._store.transaction():
            if is_new := not self._is_kept(key):
                self._store.prefer(key, import_document(self._store, "notebook", file))
        return Imported("notebook", file.stem, is_new)

    def template(self, file: File) -> Imported:
        added = self._add("template", file.stem, ".jinja", read_template(file).encode())
        values = {} if file.suffix == ".jinja" else file.mapping()
        left_out = ", ".join(key for key in _NOT_IN_TEMPLATES if values.get(key))
        return replace(added, note=f"this is left out: {left_out}" if left_out else "")

    def chat(self, file: File, character: str = "", changed: float | None = None, is_plain: bool = False) -> Imported:
        """Import a chat.

        `is_plain` marks a chat with no character and no persona, as in text-generation-webui's instruct mode.
        """
        notes: list[str] = []
        transcript = read_history(file, notes, character, self._character)
        key = f"imported.chat.{transcript.fingerprint()}"
        if self._is_kept(key):
            chat = self._store.preference(key)
            if is_new := bool(self._store.conversation(chat).deleted):
                self._store.set_deleted(chat, False)
        else:
            if not is_plain:
                self._links.link_chat(transcript, file.stem, notes)
            chat, is_new = transcript.save(self._store, key, changed), True
        return Imported("chat", self._store.conversation(chat).title, is_new, "; ".join(dict.fromkeys(notes)), chat)

    def _reader(self, file: File) -> Callable[[File], Imported]:
        by_suffix: dict[str, Callable[[File], Imported]] = {".jsonl": self.chat, ".jinja": self.template}
        if file.suffix in by_suffix:
            return by_suffix[file.suffix]
        if file.suffix == ".txt":
            return self.preset if is_preset_text(file.text()) else self.prompt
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
            if is_persona(file, values):
                return self.persona
            if is_card(values):
                return self.character
            if is_tavern_preset(values) or any(map(is_setting, values)):
                return self.preset
            if "content" in values:
                return self.prompt
        raise InputError(f"{file.name} is not a character, chat, lorebook, persona, preset, prompt or template.")

    def _is_kept(self, key: str) -> bool:
        """Whether the database has the chat or notebook that was imported under this key, if only under Deleted."""
        earlier = self._store.preference(key)
        is_kept = self._store.has(earlier)
        if self._source and earlier and (not is_kept or self._store.conversation(earlier).deleted):
            raise DeletedError
        return is_kept

    def _add(
        self,
        kind: str,
        name: str,
        suffix: str,
        data: bytes,
        adapted: bytes | None = None,
        identities: Mapping[Key, str] | None = None,
    ) -> Imported:
        """Store a file once. A file is recognised by its `data`, and stored as `adapted` if that is given."""
        key = _key(kind, name, data)
        with self._content.lock:
            earlier = self._store.preference(key)
            path = self._content.get(kind, earlier or name)
            is_known = path is not None and bool(earlier or File.read(path).data in (data, adapted))
            stays_deleted = bool(self._source and earlier and not path)
            if not (is_known or stays_deleted):
                path = self._content.add(kind, name, suffix, adapted or data)
            stem = path.stem if path else earlier
            if stem != earlier:
                self._store.prefer(key, stem)
        for identity in (identities or {}).items():
            self._links.remember(*identity, stem)
        if stays_deleted:
            raise DeletedError
        return Imported(kind, stem, not is_known)


def _key(kind: str, name: str, data: bytes) -> str:
    return f"imported.{kind}.{hashlib.sha256(name.encode(errors='replace') + data).hexdigest()}"
