"""Lorebooks, as a card's `character_book` or as SillyTavern's world file. Each is written back in its own form."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Final

from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from modules.core.files import File, as_flag, as_list, as_mapping, as_text, lower_keys
from modules.core.limits import MOST_LORE_ENTRIES, require_at_most
from modules.errors import InputError
from modules.storage.content import Content
from modules.storage.library.comma_lists import split_list

BEFORE, AFTER, AT_DEPTH = 0, 1, 4  # SillyTavern's numbers. Its other places count as AFTER.
_CARDS_OWN: Final = "tokenloom/own"
_DEFAULTS: Final = "tokenloom/defaults"
_KEY_FIELDS: Final = ("keys", "secondary_keys")
EDITABLE: Final = (
    *_KEY_FIELDS,
    *("comment", "content", "position", "depth", "insertion_order", "enabled", "constant", "whole_words"),
)
_WORLD_NAMES: Final = {
    "keys": "key",
    "secondary_keys": "keysecondary",
    "insertion_order": "order",
    "whole_words": "matchWholeWords",
}
_EXTENSION_NAMES: Final = {"position": "position", "depth": "depth", "whole_words": "match_whole_words"}


def _keys(value: object) -> list[str]:
    keys = value.split(",") if isinstance(value, str) else as_list(value)
    return list(filter(None, (as_text(key).strip() for key in keys)))


def _named(default: Any, extension: str, *names: str) -> Any:
    """Declare a field by all its names. SillyTavern puts what a card has no field for under `extensions`."""
    return Field(default, validation_alias=AliasChoices(AliasPath("extensions", extension), *names))


Text = Annotated[str, BeforeValidator(as_text)]
Keys = Annotated[list[str], BeforeValidator(_keys)]


class _Lenient(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="wrap")
    @classmethod
    def _or_default(cls, value: Any, validate: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        """Take null or an empty text for the default, as tools write those for whatever is not set."""
        try:
            return validate(value)
        except ValidationError:
            return cls.model_fields[str(info.field_name)].default


class Entry(_Lenient):
    id: Text = ""
    is_cards_own: bool = _named(False, _CARDS_OWN)
    """Whether it was added to a card in our editor, and so is no copy from the card's linked world."""
    comment: Text = Field("", validation_alias=AliasChoices("comment", "name"))
    keys: Keys = Field([], validation_alias=AliasChoices("keys", "key"))
    secondary_keys: Keys = Field([], validation_alias=AliasChoices("secondary_keys", "keysecondary"))
    content: Text = ""
    enabled: bool = True
    constant: bool = False
    selective: bool = False
    logic: int = _named(0, "selectiveLogic", "selectiveLogic")
    """Of the secondary keys, there must be: 0 any, 1 not all, 2 none, 3 all."""
    insertion_order: float = Field(100, validation_alias=AliasChoices("insertion_order", "order"))
    priority: float | None = None
    position: int = _named(AFTER, "position", "position")
    depth: int = _named(4, "depth", "depth")
    scan_depth: int | None = _named(None, "scan_depth", "scanDepth")
    case_sensitive: bool | None = Field(
        None,
        validation_alias=AliasChoices("case_sensitive", "caseSensitive", AliasPath("extensions", "case_sensitive")),
    )
    whole_words: bool | None = _named(None, "match_whole_words", "matchWholeWords", "whole_words")
    """Where this or `case_sensitive` is not set, `parse_lorebook` gives it the book's default."""
    use_regex: bool = False
    probability: float = _named(100, "probability", "probability")
    use_probability: bool = _named(True, "useProbability", "useProbability")
    exclude_recursion: bool = _named(False, "exclude_recursion", "excludeRecursion")
    prevent_recursion: bool = _named(False, "prevent_recursion", "preventRecursion")

    @property
    def label(self) -> str:
        return self.comment or ", ".join(self.keys) or self.content[:30]


class Lorebook(_Lenient):
    name: Text = ""
    scan_depth: int = 4
    token_budget: int = 0
    recursive_scanning: bool = False
    entries: list[Entry] = []


def is_lorebook(values: dict[str, Any]) -> bool:
    return isinstance(_listed(_book(values)), dict | list)


def read_lorebook(file: File) -> Lorebook:
    if not is_lorebook(values := file.mapping()):
        raise InputError(f"{file.name} is not a lorebook: it has no `entries`.")
    return parse_lorebook(values, file.name)


def open_lorebooks(content: Content, names: Sequence[str], owner: str, warnings: list[str]) -> list[Lorebook]:
    """Open lorebooks by name. One that is gone or broken adds a warning, for the chat or story that is its `owner`."""
    books = []
    for name in dict.fromkeys(names):
        try:
            books.append(read_lorebook(File.read(content.find("lorebook", name))))
        except InputError as error:
            warnings.append(f"This {owner} goes on without its lorebook {name}. {error}")
    return books


def parse_lorebook(values: object, source: str) -> Lorebook:
    book = _book(as_mapping(values))
    require_at_most(source, len(entries := _raw_entries(book)), MOST_LORE_ENTRIES, "lorebook entries")
    defaults = as_mapping(as_mapping(book.get("extensions")).get(_DEFAULTS))
    parsed = [_parse_entry(entry, defaults) for entry in entries]
    return Lorebook.model_validate(defaults | _without_nulls(book) | {"entries": parsed})


def with_defaults(values: dict[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return A book that carries what SillyTavern keeps in its settings, unless it does already.

    The `defaults` are any of `whole_words`, `case_sensitive`, `scan_depth` and `recursive_scanning`.
    """
    return _changed(values, {"extensions": {_DEFAULTS: dict(defaults)} | as_mapping(_book(values).get("extensions"))})


def typed_fields(edit: Mapping[str, Any]) -> dict[str, Any]:
    """Return an entry's fields from the editor, with the types that a parsed entry has.

    Keys may come as a line of text.
    """
    given = {name: edit[name] for name in EDITABLE if name in edit}
    keys = {name: split_list(given[name]) for name in _KEY_FIELDS if isinstance(given.get(name), str)}
    return Entry.model_validate(given | keys).model_dump(include=set(given))


def with_entries(values: dict[str, Any], edited: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Apply edits to a book.

    Each edited entry has the fields that changed and, unless it is new, the `index` that it had.
    """
    book = _book(values)
    earlier, is_world = dict(enumerate(_raw_entries(book))), isinstance(_listed(book), dict)
    entries = [_edited(earlier.get(each.get("index", -1)), each, is_world) for each in edited]
    numbered = {str(uid): entry | {"uid": uid} for uid, entry in enumerate(entries)}
    return _changed(values, {"entries": numbered if is_world else entries})


def _changed(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    book = _book(values)
    return book | changes if book is values else values | {"data": book | changes}


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _book(values: dict[str, Any]) -> dict[str, Any]:
    return as_mapping(values.get("data")) if values.get("spec") == "lorebook_v3" else values


def _listed(book: dict[str, Any]) -> object:
    return lower_keys(book).get("entries")


def _raw_entries(book: dict[str, Any]) -> list[dict[str, Any]]:
    entries = _listed(book)
    return [entry for entry in as_list(entries) or as_mapping(entries).values() if isinstance(entry, dict)]


def _parse_entry(raw: dict[str, Any], defaults: Mapping[str, Any]) -> Entry:
    raw = raw | lower_keys(raw)  # the keys that people type themselves are all in lower case
    meant: dict[str, Any] = {}
    if as_flag(raw.get("disable")):
        meant["enabled"] = False
    if as_text(raw.get("position")).lower() == "before_char":
        meant["position"] = BEFORE
    if "selectiveLogic" in as_mapping(raw.get("extensions")):  # SillyTavern sets it on every entry that it exports
        meant["use_regex"] = False
    entry = Entry.model_validate(_without_nulls(raw) | meant)
    unset = (name for name in ("whole_words", "case_sensitive") if getattr(entry, name) is None)
    return entry.model_copy(update={name: as_flag(defaults.get(name)) for name in unset})


def _edited(raw: dict[str, Any] | None, edit: Mapping[str, Any], is_world: bool) -> dict[str, Any]:
    changes = typed_fields(edit)
    if raw is None:  # whole words, as in SillyTavern
        required = {*_KEY_FIELDS, "insertion_order", "content", "enabled", "position"}
        changes = Entry.model_validate({}).model_dump(include=required) | {"whole_words": True} | changes
    raw = raw or ({} if is_world else {"extensions": {_CARDS_OWN: True}})
    if changes.get("secondary_keys"):
        changes["selective"] = True
    if is_world:
        if "enabled" in changes:
            changes["disable"] = not changes.pop("enabled")
        return raw | {_WORLD_NAMES.get(name, name): value for name, value in changes.items()}
    if extended := {theirs: changes.pop(ours) for ours, theirs in _EXTENSION_NAMES.items() if ours in changes}:
        changes["extensions"] = as_mapping(raw.get("extensions")) | extended
    if "position" in extended:
        changes["position"] = "before_char" if extended["position"] == BEFORE else "after_char"
    return raw | changes
