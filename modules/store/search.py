"""Find chats by the words in their titles and in any of their branches, and documents by their texts."""

from collections.abc import Iterable
from typing import Final, NamedTuple

import regex

from modules.store.records import Conversation
from modules.store.store import Store

_MOST_HITS: Final = 50
_MOST_WORDS: Final = 12
_TERM: Final = regex.compile(r'["“]([^"”]+)["”]|([^\s"]+)')
# The index splits at spaces and punctuation, so it cannot find a word of these scripts, or a sign.
_UNINDEXED: Final = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]|^[\W_]+$")


class Hit(NamedTuple):
    chat: Conversation
    message: int | None
    """The newest one that matches. None if only the title or the character does."""
    excerpt: str


def search(store: Store, query: str) -> list[Hit]:
    """A message must have every word, or the start of it, and every phrase in quotes."""
    if not (terms := _terms(query)):
        return []
    newest, names, hits = _newest_matches(store, terms), store.character_names(), []
    for chat in store.conversations("chat"):
        name = f"{chat.title} {names.get(chat.character, chat.character)}".casefold()
        if chat.id in newest or all(term.casefold() in name for term in terms):
            message = newest.get(chat.id)
            hits.append(Hit(chat, message, _excerpt(store.message(chat.id, message).shown, terms) if message else ""))
            if len(hits) == _MOST_HITS:
                break
    return hits


def search_texts(texts: Iterable[tuple[Conversation, str]], query: str) -> list[Hit]:
    """A document's messages are only pieces of its text, and the index cannot match across them."""
    terms = _terms(query)
    found = ((each, text, f"{each.title} {text}".casefold()) for each, text in texts)
    return [
        Hit(each, None, _excerpt(text, terms))
        for each, text, folded in found
        if all(t.casefold() in folded for t in terms)
    ]


def _terms(query: str) -> list[str]:
    return [phrase or word for phrase, word in _TERM.findall(query.replace("\0", " "))][:_MOST_WORDS]


def _newest_matches(store: Store, terms: list[str]) -> dict[int, int]:
    scanned = [term for term in terms if _UNINDEXED.search(term)]
    conditions = ["deleted IS NULL", *["instr(messages.shown, ?)"] * len(scanned)]
    tables, values = "messages NOT INDEXED", list(scanned)
    if indexed := [f'"{term}"' + "*" * (len(term) > 1) for term in terms if term not in scanned]:
        tables = "words CROSS JOIN messages ON id = words.rowid"
        conditions.append("words MATCH ?")
        values.append(" ".join(indexed))
    select = f"SELECT conversation, max(id) FROM {tables} WHERE {' AND '.join(conditions)} GROUP BY conversation"
    return dict(store.query(select, *values))


def _excerpt(text: str, terms: list[str]) -> str:
    found = regex.search("|".join(map(regex.escape, terms)), text, regex.IGNORECASE)
    place = found.start() if found else 0
    start = 0 if place < 24 else text.find(" ", place - 24, place) + 1 or place - 12
    return "…" * bool(start) + " ".join(text[start : start + 120].split())
