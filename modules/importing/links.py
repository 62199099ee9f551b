"""Point imported cards and chats at the files that came with them, which may have other names here."""

from collections.abc import Iterable
from typing import Any, Literal

from modules.chat.options import ChatOptions
from modules.importing.histories import tavern_options
from modules.importing.source import THE_USER, Source
from modules.importing.transcript import Transcript
from modules.storage.content import Content, file_name
from modules.storage.database import Store
from modules.storage.library.card_lore import embedded_book, linked_world, relinked, shares_entries, with_link
from modules.storage.library.cards import DEFAULT_CHARACTER, Card
from modules.storage.library.lorebooks import open_lorebooks

# How a source refers to a file: by its own identity for it, or only by the name of the character or persona in it.
Key = Literal["character", "character name", "lorebook", "persona", "persona name"]


class Links:
    """Resolves references between imported files.

    With a `source`, only the files of that folder count. Single files also find earlier imports, and namesakes.
    """

    def __init__(self, store: Store, content: Content, source: Source | None) -> None:
        self._store, self._content, self._source = store, content, source
        self._names: dict[tuple[Key, str], list[str]] = {}

    def remember(self, key: Key, theirs: str, ours: str) -> None:
        self._names.setdefault((key, theirs), []).append(ours)
        if self._store.preference(preference := f"imported.as.{key}.{theirs}") != ours:
            self._store.prefer(preference, ours)

    def link_card(self, card: Card, notes: list[str]) -> Card:
        """Return the card, linked to its own world or to none. What the user should know is added to `notes`."""
        if not (link := linked_world(card)):
            return card
        candidates = [*self._imported("lorebook", link), *self._namesake("lorebook", link)]
        if not self._source and (copy := embedded_book(card)).entries:
            worlds = {name: open_lorebooks(self._content, [name], "card", []) for name in candidates}
            candidates = [name for name in candidates if any(shares_entries(copy, world) for world in worlds[name])]
        if candidates:
            return card if candidates[0] == link else relinked(card, candidates[0])
        if not self._content.get("lorebook", link):
            return card
        notes.append(f"it is not linked to your lorebook {link}, which is not the world of that name that it had")
        return with_link(card, "")

    def link_chat(self, transcript: Transcript, file_stem: str, notes: list[str]) -> None:
        """Give another tool's chat its character, lorebooks and persona."""
        if (origin := transcript.origin) is None:
            return
        source = self._source or Source()
        about = origin.metadata or source.group_metadata(file_stem)
        options: dict[str, Any] = transcript.options.model_dump() | tavern_options(about)
        worlds = [*options["lorebooks"], *source.extra_worlds().get(origin.character, []), *source.global_worlds()]
        options["lorebooks"] = list(dict.fromkeys(filter(None, (self._world(name, notes) for name in worlds))))
        if user := source.user:
            options |= {"user": user.name, "persona": self._first("persona", [THE_USER])}
            for line in transcript.messages:
                line.speaker = user.name if line.role == "user" else line.speaker
        elif options["user"]:
            options["persona"] = self._persona([about.get("persona"), origin.persona], options["user"], notes)
        transcript.options = ChatOptions.parse(options)
        if origin.names_character:
            transcript.character = self._character(origin.character, transcript.character, notes)

    def _character(self, identity: str, name: str, notes: list[str]) -> str:
        found = self._imported("character", identity or name)
        if not (self._source and identity):
            found = found or self._imported("character name", name)
        if found:
            return found[0]
        for candidate in filter(None, (identity, name)):
            if self._source and candidate != DEFAULT_CHARACTER and self._content.get("character", candidate):
                notes.append(f"its character did not come with it, so it goes on with your {candidate}")
                return candidate
            if found := self._namesake("character", candidate):
                return found[0]
        return identity or name

    def _world(self, name: str, notes: list[str]) -> str:
        if found := [*self._imported("lorebook", name), *self._namesake("lorebook", name)]:
            return found[0]
        if not self._content.get("lorebook", name):
            return name  # the chat itself says that it is missing
        notes.append(f"its world {name} did not come with it, and your lorebook of that name is not used")
        return ""

    def _persona(self, identities: list[Any], name: str, notes: list[str]) -> str:
        if own := self._first("persona", (each for each in identities if each and isinstance(each, str))):
            return own
        namesakes = set(self._imported("persona name", name) or self._namesake("persona", name))
        if len(namesakes) <= 1:
            return min(namesakes, default="")
        usual = (self._first("persona", [each]) for each in (self._source or Source()).usual_personas)
        if not (chosen := next((each for each in usual if each in namesakes), "")):
            notes.append(f"it does not say which persona named {name} is its own, so it has none")
        return chosen

    def _first(self, key: Key, identities: Iterable[str]) -> str:
        return next((name for identity in identities for name in self._imported(key, identity)), "")

    def _imported(self, key: Key, theirs: str) -> list[str]:
        if self._source:
            return self._names.get((key, theirs), [])
        ours = self._store.preference(f"imported.as.{key}.{theirs}")
        return [ours] if ours and self._content.get(key.removesuffix(" name"), ours) else []

    def _namesake(self, kind: str, name: str) -> list[str]:
        path = None if self._source else self._content.get(kind, name) or self._content.get(kind, file_name(name))
        return [path.stem] if path else []
