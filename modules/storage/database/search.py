"""Find chats by the words in their titles, branches and attachments, and documents by their texts."""

import unicodedata
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Final, NamedTuple

import regex

from modules.storage.database.records import Conversation
from modules.storage.database.store import Store

_MOST_WORDS: Final = 12
_TERM: Final = regex.compile(r'["“]([^"”]+)["”]|([^\s"]+)')
# The index splits at spaces and punctuation, so it cannot find a word of these scripts, or a sign.
_UNINDEXED: Final = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]|^[\W_]+$")
_ACCENTS: Final = "[\u0300-\u036f]*"


class Hit(NamedTuple):
    chat: Conversation
    message: int | None
    """The newest one that matches. None if only the title or the character does."""
    excerpt: str


class _Query:
    """Matches text as the index does, whatever its case and accents."""

    def __init__(self, query: str) -> None:
        self.terms = [phrase or word for phrase, word in _TERM.findall(query.replace("\0", " "))][:_MOST_WORDS]
        plain = (regex.sub(_ACCENTS, "", _decomposed(term)).casefold() for term in self.terms)
        self._patterns = [regex.compile(_ACCENTS.join(map(regex.escape, term)), regex.I | regex.F) for term in plain]

    def matches(self, text: str) -> bool:
        text = _decomposed(text).casefold()
        return all(pattern.search(text) for pattern in self._patterns)

    def excerpt(self, text: str) -> str:
        text = _decomposed(text)
        place = min((found.start() for pattern in self._patterns if (found := pattern.search(text))), default=0)
        start = 0 if place < 24 else text.find(" ", place - 24, place) + 1 or place - 12
        return ("…" if start else "") + unicodedata.normalize("NFC", " ".join(text[start : start + 120].split()))


def search(store: Store, query: str, most: int | None = None) -> list[Hit]:
    """Search the chats.

    A message, with its attachments, must have every word, or the start of it, and every phrase in quotes.
    """
    return list(islice(_chat_hits(store, wanted), most)) if (wanted := _Query(query)).terms else []


def search_texts(texts: Iterable[tuple[Conversation, str]], query: str, most: int | None = None) -> list[Hit]:
    """Search whole texts. A document's messages are only pieces of it, and the index cannot match across them."""
    wanted = _Query(query)
    hits = (Hit(each, None, wanted.excerpt(text)) for each, text in texts if wanted.matches(f"{each.title} {text}"))
    return list(islice(hits, most))


def _chat_hits(store: Store, wanted: _Query) -> Iterator[Hit]:
    newest, names = _newest_matches(store, wanted.terms), store.character_names()
    for chat in store.conversations("chat"):
        if message := newest.get(chat.id):
            [(text,)] = store.query("SELECT text FROM searchable WHERE id = ?", message)
            yield Hit(chat, message, wanted.excerpt(text))
        elif wanted.matches(f"{chat.title} {names.get(chat.character, chat.character)}"):
            yield Hit(chat, None, "")


def _newest_matches(store: Store, terms: list[str]) -> dict[int, int]:
    scanned = [term for term in terms if _UNINDEXED.search(term)]
    conditions = ["deleted IS NULL", *["instr(searchable.text, ?)"] * len(scanned)]
    tables, values = "searchable", list(scanned)
    if indexed := [f'"{term}"' + ("*" if len(term) > 1 else "") for term in terms if term not in scanned]:
        tables = "words CROSS JOIN searchable ON id = words.rowid"
        conditions.append("words MATCH ?")
        values.append(" ".join(indexed))
    select = f"SELECT +conversation, max(id) FROM {tables} WHERE {' AND '.join(conditions)} GROUP BY 1"
    return dict(store.query(select, *values))


def _decomposed(text: str) -> str:
    return unicodedata.normalize("NFD", text)
