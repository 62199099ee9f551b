"""Files as the fields of an editor. Saving takes only the fields that changed, and keeps all else in the file."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Final, NamedTuple

from modules.core.files import File, as_list, as_mapping, as_text, json_bytes
from modules.errors import InputError
from modules.storage.content import Content, name_number
from modules.storage.library.card_files import fullest_suffix, load_card, with_picture, write_card
from modules.storage.library.card_lore import copied_entries, embedded_book, linked_world, with_link
from modules.storage.library.cards import NOTES, TEXTS, blank_card
from modules.storage.library.comma_lists import join_list, split_list
from modules.storage.library.lorebooks import EDITABLE, Lorebook, open_lorebooks, read_lorebook, with_entries
from modules.storage.library.merging import ConflictError, Fields, merged_changes
from modules.storage.library.personas import Persona, read_persona
from modules.storage.library.pictures import thumbnail
from modules.storage.library.templates import read_template, sample_prompt


class _Form(NamedTuple):
    read: Callable[[Path], Fields]
    write: Callable[[Path | None, Fields], tuple[str, bytes]]
    """From the present file, if any, and the changes, to a suffix and the new content."""


def read_form(content: Content, kind: str, name: str) -> Fields:
    path = content.find(kind, name)
    return {"name": path.stem, **_FORMS[kind].read(path)}


def save_form(
    content: Content, kind: str, name: str | None, changes: Fields, seen: Fields | None = None, insist: bool = False
) -> str:
    """Save the changed fields, or without a `name` add a file. Returns the file's name.

    `seen` has those fields as `read_form` gave them, so that what was saved since is kept. Where it cannot be, this
    raises a ConflictError unless told to `insist`.
    """
    if (name is None or "name" in changes) and not as_text(changes.get("name")).strip():
        raise InputError("Give it a name first.")
    with content.lock:
        if name is None:
            return _add_once(content, kind, as_text(changes["name"]), *_FORMS[kind].write(None, changes))
        if seen is not None:
            if not content.get(kind, name) and (trash_id := content.last_trash_id(kind, name)):
                if not insist:
                    raise ConflictError(f"{name} was deleted elsewhere. Bring it back, with your changes?")
                content.restore(kind, trash_id)
            changes = merged_changes(changes, seen, read_form(content, kind, name), insist)
        return content.replace(kind, name, *_FORMS[kind].write(content.find(kind, name), changes)).stem


def set_picture(content: Content, name: str, picture: bytes) -> None:
    thumbnail(picture)  # fails if it is not one
    with content.lock:
        card = with_picture(load_card(content.find("character", name)), picture)
        content.replace("character", name, suffix := fullest_suffix(card), write_card(card, suffix))


def replaced_entries(content: Content, name: str) -> list[int]:
    """Return the indexes of a card's entries that have no effect, because its linked world replaces them."""
    card = load_card(content.find("character", name))
    worlds = open_lorebooks(content, [linked_world(card)], "card", [])
    return sorted(copied_entries(card, worlds[0])) if worlds else []


def _add_once(content: Content, kind: str, name: str, suffix: str, data: bytes) -> str:
    """Add a file. A save that arrives twice finds the file that it made, also under a number."""
    namesakes = (path for stem, path in content.listing(kind).items() if name_number(stem, name) is not None)
    same = next((path for path in namesakes if File.read(path).data == data), None)
    return (same or content.add(kind, name, suffix, data)).stem


def _read_character(path: Path) -> Fields:
    card = load_card(path)
    return {
        **{key: card.text(key) for key in (*TEXTS, *NOTES)},
        "alternate_greetings": card.texts("alternate_greetings"),
        "tags": join_list(card.texts("tags")),
        "world": linked_world(card),
        "entries": _entries(embedded_book(card)),
        "has_picture": bool(card.picture),
    }


def _write_character(path: Path | None, changes: Fields) -> tuple[str, bytes]:
    card = load_card(path) if path else blank_card()
    values: dict[str, Any] = {key: as_text(changes[key]) for key in (*TEXTS, *NOTES) if key in changes}
    if "alternate_greetings" in changes:
        values["alternate_greetings"] = list(filter(None, map(as_text, as_list(changes["alternate_greetings"]))))
    if "tags" in changes:
        values["tags"] = split_list(as_text(changes["tags"]))
    if "world" in changes:
        card = with_link(card, as_text(changes["world"]))
    if "entries" in changes:
        book = as_mapping(card.data.get("character_book")) or {"extensions": {}}
        values["character_book"] = with_entries(book, changes["entries"])
    return (suffix := fullest_suffix(card)), write_card(card.changed(values), suffix)


def _entries(book: Lorebook) -> list[Fields]:
    """Return a book's entries for the editor. Each has `lines`, its lists of keys as they are typed."""
    return [
        entry.model_dump(include=set(EDITABLE))
        | {"lines": {"keys": join_list(entry.keys), "secondary_keys": join_list(entry.secondary_keys)}}
        for entry in book.entries
    ]


def _write_lorebook(path: Path | None, changes: Fields) -> tuple[str, bytes]:
    values = File.read(path).mapping() if path else {"entries": {}}
    return ".json", json_bytes(with_entries(values, changes["entries"]) if "entries" in changes else values)


def _write_persona(path: Path | None, changes: Fields) -> tuple[str, bytes]:
    persona = read_persona(File.read(path)) if path else Persona("")
    return ".yaml", persona._replace(
        **{key: as_text(changes[key]) for key in Persona._fields if key in changes}
    ).to_bytes()


def _read_template(path: Path) -> Fields:
    file = File.read(path)
    return {"text": file.text() if file.suffix == ".jinja" else read_template(file)}


def _write_template(_: Path | None, changes: Fields) -> tuple[str, bytes]:
    sample_prompt(source := as_text(changes.get("text")), "The template")
    return ".jinja", source.encode()


_FORMS: Final = {
    "character": _Form(_read_character, _write_character),
    "lorebook": _Form(lambda path: {"entries": _entries(read_lorebook(File.read(path)))}, _write_lorebook),
    "persona": _Form(lambda path: read_persona(File.read(path))._asdict(), _write_persona),
    "prompt": _Form(
        lambda path: {"text": File.read(path).text()}, lambda _, new: (".txt", as_text(new.get("text")).encode())
    ),
    "template": _Form(_read_template, _write_template),
}
