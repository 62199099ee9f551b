"""Load the files that a stored chat's prompt draws on: its character, persona, lorebooks and template."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from modules.chat.options import ChatOptions
from modules.conversation.chat_formats import RWKV_FORMATS, SpeakerFormat
from modules.conversation.context.characters import card_macros
from modules.conversation.context.chat_context import ChatContext
from modules.core.files import File
from modules.errors import InputError
from modules.extensions import Extension
from modules.model_manager.host import ModelHost
from modules.storage.content import Content
from modules.storage.database import StorageError, Store
from modules.storage.library.card_files import load_card
from modules.storage.library.card_lore import card_lorebooks
from modules.storage.library.cards import Card, blank_card
from modules.storage.library.personas import Persona, read_persona
from modules.storage.library.templates import read_template


@dataclass(frozen=True)
class ChatSetup:
    options: ChatOptions
    card: Card
    context: ChatContext
    warnings: list[str]
    """Which files are gone or broken. The chat goes on without them."""


class ChatSetups:
    def __init__(self, store: Store, content: Content, host: ModelHost, extensions: Sequence[Extension]) -> None:
        self._store, self._content, self._host, self.extensions = store, content, host, extensions

    def of(self, chat: int, turn: int = 0) -> ChatSetup:
        """Return a chat's options and context. Another `turn` gives other random macros."""
        conversation = self._store.conversation(chat)
        options, warnings = ChatOptions.parse(conversation.options), list[str]()
        card = self._card_or_copy(conversation.character, warnings)
        persona = Persona(options.user)
        books = card_lorebooks(self._content, card, warnings, options.lorebooks)
        try:
            persona = read_persona(self._file("persona", options.persona)) if options.persona else persona
        except InputError as error:
            warnings.append(f"This chat goes on without its persona. {error}")
        macros = card_macros(card, persona.name, chat, turn)
        context = ChatContext.of_card(card, macros, books, options.system_prompt)
        note = [(options.note_depth, text)] if (text := macros.fill(options.note)) else []
        context = replace(
            context,
            persona=macros.fill(persona.description),
            notes=[*note, *context.notes],
            style=options.style,
            instruction=options.instruction,
            template=self._template(warnings),
        )
        return ChatSetup(options=options, card=card, context=context, warnings=warnings)

    def card(self, character: str) -> Card:
        """Return a character's card. The database keeps a copy, with which its chats go on if the file is lost."""
        card = load_card(self._content.find("character", character))
        with suppress(StorageError):
            if self._store.preference(key := f"card.{character}") != card.document:
                with self._store.transaction():
                    self._store.prefer(key, card.document)
                    self._store.name_character(character, card.text("name") or character)
        return card

    @property
    def template_name(self) -> str:
        """Return the template that the user picked for the present model. Empty for the model's own."""
        return str(self._store.preference(f"template.{self._host.shown_name}", ""))

    def pick_template(self, name: str) -> None:
        if name and name not in RWKV_FORMATS:
            read_template(self._file("template", name))
        self._store.prefer(f"template.{self._host.shown_name}", name)

    def _card_or_copy(self, character: str, warnings: list[str]) -> Card:
        try:
            return self.card(character)
        except InputError as error:
            copy = self._store.preference(f"card.{character}")
            cause = str(error) if self._content.get("character", character) else f"There is no file for {character}."
            warnings.append(f"{cause} This chat goes on with {'the last copy' if copy else 'the name alone'}.")
            return Card(copy) if copy else blank_card().changed({"name": character})

    def _template(self, warnings: list[str]) -> str | SpeakerFormat | None:
        try:
            name = self.template_name
            return RWKV_FORMATS.get(name) or read_template(self._file("template", name)) if name else None
        except InputError as error:
            warnings.append(f"The model's own template is used. {error}")
            return None

    def _file(self, kind: str, name: str) -> File:
        return File.read(self._content.find(kind, name))
