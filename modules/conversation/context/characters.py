"""A character as one user meets it, with the placeholders of its card filled in."""

import re
from dataclasses import dataclass
from typing import Final

from modules.conversation.context.macros import Macros
from modules.core.files import as_mapping, as_text, as_whole
from modules.storage.library.cards import Card

DEFAULT_USER: Final = "You"
_NOTE_DEPTH: Final = 4  # SillyTavern's default


@dataclass(frozen=True)
class Character:
    name: str
    user: str
    greetings: tuple[str, ...] = ()
    system_prompt: str = ""
    description: str = ""
    examples: str = ""

    @property
    def greeting(self) -> str:
        return self.greetings[0] if self.greetings else ""


def card_macros(card: Card, user: str, chat: int = 0, turn: int = 0) -> Macros:
    names = card.text("nickname") or card.text("name"), user.strip() or card.text("your_name") or DEFAULT_USER
    character, user = (" ".join(name.split()) for name in names)
    return Macros(character, user, chat, turn)


def resolve_character(card: Card, macros: Macros, system_prompt: str = "") -> Character:
    """Fill in a card's macros.

    A card's own system prompt replaces the user's, which it can bring in as `{{original}}`.
    """
    labels = {"description": "", "personality": "{{char}}'s personality: ", "scenario": "Scenario: "}
    description = paragraphs(*(label + text for key, label in labels.items() if (text := card.text(key))))
    examples = paragraphs(*re.split(r"(?i)<start>", card.text("mes_example")))
    greetings = filter(None, map(macros.fill, [card.text("first_mes"), *card.texts("alternate_greetings")]))
    system_prompt = macros.fill(system_prompt)
    return Character(
        macros.character,
        macros.user,
        tuple(greetings),
        macros.fill(card.text("system_prompt"), system_prompt) or system_prompt,
        macros.fill(description),
        macros.fill(examples),
    )


def card_notes(card: Card, macros: Macros) -> list[tuple[int, str]]:
    """Return A card's system texts inside a chat, filled in, each with the number of messages that follow it.

    They are its `depth_prompt` and then its `post_history_instructions`. An empty one is left out.
    """
    note = as_mapping(card.extensions.get("depth_prompt"))
    depth = as_whole(note.get("depth"))
    notes = [
        (_NOTE_DEPTH if depth is None or depth < 0 else depth, as_text(note.get("prompt"))),
        (0, card.text("post_history_instructions")),
    ]
    return [(depth, filled) for depth, text in notes if (filled := macros.fill(text))]


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, map(str.strip, texts)))
