"""A card's lorebooks: the book that it embeds, and the world that it links to by name."""

from collections.abc import Sequence

from modules.core.files import as_mapping, as_text
from modules.storage.content import Content
from modules.storage.library.cards import Card
from modules.storage.library.lorebooks import Lorebook, open_lorebooks, parse_lorebook


def card_lorebooks(content: Content, card: Card, warnings: list[str], chosen: Sequence[str] = ()) -> list[Lorebook]:
    """Return the embedded book, the lorebooks `chosen` for a chat, and the linked world, each once.

    SillyTavern saves a card with a copy of its world. The copy only stands in while that world is gone or broken. A
    file that cannot be read adds to `warnings`.
    """
    book, link = embedded_book(card), linked_world(card)
    linked = [link] if link and content.get("lorebook", link) else []
    others = [name for name in chosen if not linked or name.casefold() != link.casefold()]
    worlds = open_lorebooks(content, linked, "chat", warnings)
    copied = copied_entries(card, worlds[0]) if worlds else set()
    own = [entry for index, entry in enumerate(book.entries) if index not in copied]
    return [book.model_copy(update={"entries": own}), *open_lorebooks(content, others, "chat", warnings), *worlds]


def embedded_book(card: Card) -> Lorebook:
    return parse_lorebook(card.data.get("character_book"), card.text("name"))


def linked_world(card: Card) -> str:
    return as_text(card.extensions.get("world"))


def relinked(card: Card, world: str) -> Card:
    """Return the card linked to a world under another name.

    Its copy of that world is renamed too, and so stays a copy.
    """
    card, is_copy = with_link(card, world), _embeds_a_copy(card)
    return card.changed({"character_book": card.data["character_book"] | {"name": world}}) if is_copy else card


def with_link(card: Card, world: str) -> Card:
    return card.changed({"extensions": card.extensions | {"world": world}})


def shares_entries(book: Lorebook, other: Lorebook) -> bool:
    """Whether two books have an entry with the same content, as two versions of one book do."""
    return bool({entry.content for entry in book.entries} & {entry.content for entry in other.entries})


def copied_entries(card: Card, world: Lorebook) -> set[int]:
    """Return the indexes of the embedded entries that are copies from the linked world.

    SillyTavern names the copy after the world, and gives each entry an id. Other tools' copies are known by their keys.
    """
    book, keys = embedded_book(card), {tuple(entry.keys) or entry.content for entry in world.entries}
    is_copy = _embeds_a_copy(card)
    return {
        index
        for index, entry in enumerate(book.entries)
        if not entry.is_cards_own and ((is_copy and entry.id) or (tuple(entry.keys) or entry.content) in keys)
    }


def _embeds_a_copy(card: Card) -> bool:
    name = as_text(as_mapping(card.data.get("character_book")).get("name"))
    return bool(name) and name.casefold() == linked_world(card).casefold()
