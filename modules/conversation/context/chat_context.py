"""All that a chat's prompt draws on besides its messages: its character, persona, lorebooks, notes and style."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from modules.conversation.chat_formats import Layout, SpeakerFormat, Style
from modules.conversation.context.characters import Character, card_notes, paragraphs, resolve_character
from modules.conversation.context.lore import surround
from modules.conversation.context.macros import Macros
from modules.storage.library.cards import DEFAULT_CHARACTER, Card
from modules.storage.library.lorebooks import Entry, Lorebook


@dataclass(frozen=True, kw_only=True)
class ChatContext:
    """The inputs to a chat's prompt besides its messages.

    The default is the plain assistant, which adds nothing to the messages.
    """

    character: Character = field(default_factory=lambda: Character(DEFAULT_CHARACTER, "User"))
    macros: Macros = field(default_factory=lambda: Macros(DEFAULT_CHARACTER, "User"))
    persona: str = ""
    books: Sequence[Lorebook] = ()
    notes: Sequence[tuple[int, str]] = ()
    """System texts inside the chat, each with the number of messages that follow it."""
    style: Style = "instruct"
    instruction: str = ""
    template: str | SpeakerFormat | None = None

    @classmethod
    def of_card(cls, card: Card, macros: Macros, books: Sequence[Lorebook], system_prompt: str = "") -> Self:
        character = resolve_character(card, macros, system_prompt)
        return cls(character=character, macros=macros, books=books, notes=card_notes(card, macros))

    @property
    def has_lore(self) -> bool:
        return any(book.entries for book in self.books)

    def system_text(self, lore: Sequence[Entry]) -> str:
        """Return the first system message, less the example dialogue."""
        character = self.character
        persona = self.persona and f"About {character.user}: {self.persona}"
        return paragraphs(character.system_prompt, surround(character.description, lore), persona)

    def with_examples(self, system_text: str) -> str:
        return paragraphs(system_text, f"Examples of how {self.character.name} talks:\n{self.character.examples}")

    def layout(self, user: str, character: str, for_user: bool) -> Layout:
        """Return the layout. The names are given, because an extension may have changed them."""
        macros = replace(self.macros, character=user, user=character) if for_user else self.macros
        instruction = macros.fill(self.instruction)
        return Layout(
            user=user,
            character=character,
            style=self.style,
            instruction=instruction,
            template=self.template,
            for_user=for_user,
        )
