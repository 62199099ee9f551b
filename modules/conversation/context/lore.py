"""Which entries of some lorebooks the latest messages call for."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Final, NamedTuple

import regex

from modules.conversation.context.characters import paragraphs
from modules.conversation.context.macros import Macros
from modules.core.limits import LORE_SECONDS
from modules.core.settings import Settings
from modules.errors import InputError
from modules.models.context_window import context_limit
from modules.models.model import Model
from modules.storage.library.lorebooks import AT_DEPTH, BEFORE, Entry, Lorebook

_SHARE: Final = 0.25  # of the context, at most
_SLASHED: Final = regex.compile(r"/(.+)/([dgimsuy]*)", regex.DOTALL)
# Korean joins particles to a word, and the other scripts have no spaces, so a word may end at any of their letters.
_UNSPACED: Final = "".join(
    rf"\p{{scx={script}}}"
    for script in ("Han", "Hiragana", "Katakana", "Hangul", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
)
_IN_A_WORD: Final = rf"[^\W{_UNSPACED}]"
_WORD_START: Final = rf"(?:(?<!{_IN_A_WORD})|(?=[{_UNSPACED}]))"
_WORD_END: Final = rf"(?:(?!{_IN_A_WORD})|(?<=[{_UNSPACED}]))"
_DECORATOR: Final = regex.compile(r"^@@.*\n?", regex.MULTILINE)


class Recalled(NamedTuple):
    entries: list[Entry]
    """In their order, with their content ready for the prompt."""
    left_out: list[str]
    """The labels of those that were called for, and did not fit."""


def recall_for(
    model: Model, settings: Settings, books: Iterable[Lorebook], texts: Sequence[str], macros: Macros
) -> Recalled:
    """Recall as much lore as a prompt for this model may hold."""
    return recall(books, texts, macros, model.count_text, (context_limit(model, settings) or float("inf")) * _SHARE)


def recall(
    books: Iterable[Lorebook], texts: Sequence[str], macros: Macros, size: Callable[[str], int], budget: float
) -> Recalled:
    """Find the entries that the texts call for. Those of low priority give way to the budgets."""
    scan = _Scan(texts, macros)
    called = [(scan.entries(book), book.token_budget or budget) for book in books]
    found = [entry for entries, own_budget in called for entry in _within(entries, size, own_budget)]
    kept = sorted(_within(found, size, budget), key=lambda entry: entry.insertion_order)
    is_kept = set(map(id, kept))
    return Recalled(kept, [entry.label for entries, _ in called for entry in entries if id(entry) not in is_kept])


def surround(text: str, lore: Sequence[Entry]) -> str:
    """Put the lore entries before and after a text. Those with a depth are left for the messages."""
    before = (entry.content for entry in lore if entry.position == BEFORE)
    return paragraphs(*before, text, *(entry.content for entry in lore if entry.position not in (BEFORE, AT_DEPTH)))


def at_depths(lore: Sequence[Entry]) -> list[tuple[int, str]]:
    return [(entry.depth, entry.content) for entry in lore if entry.position == AT_DEPTH]


def _within(entries: Iterable[Entry], size: Callable[[str], int], budget: float) -> Iterator[Entry]:
    def importance(entry: Entry) -> tuple[bool, float]:
        return entry.constant, entry.insertion_order if entry.priority is None else entry.priority

    entries, kept = list(entries), set()
    for entry in sorted(entries, key=importance, reverse=True):
        if (needed := size(entry.content)) <= budget:
            budget -= needed
            kept.add(id(entry))
    return (entry for entry in entries if id(entry) in kept)


class _Scan:
    def __init__(self, texts: Sequence[str], macros: Macros) -> None:
        self._texts, self._macros = texts, macros
        self._deadline, self._work_deadline = time.monotonic() + LORE_SECONDS, time.thread_time() + LORE_SECONDS

    def entries(self, book: Lorebook) -> list[Entry]:
        waiting = {index: entry for index, entry in enumerate(book.entries) if entry.enabled and self._is_lucky(entry)}
        found: dict[int, Entry] = {}
        while True:
            recalled = [entry.content for entry in found.values() if not entry.prevent_recursion]
            called = [index for index, entry in waiting.items() if self._is_called(entry, book, recalled)]
            found |= {index: waiting.pop(index) for index in called}
            if not (called and book.recursive_scanning):
                break
        ready = ((found[index], self._macros.fill(_DECORATOR.sub("", found[index].content))) for index in sorted(found))
        return [entry.model_copy(update={"content": content}) for entry, content in ready if content]

    def _is_lucky(self, entry: Entry) -> bool:
        is_certain = entry.probability >= 100 or not entry.use_probability
        return is_certain or self._macros.chance(entry.content).uniform(0, 100) < entry.probability

    def _is_called(self, entry: Entry, book: Lorebook, recalled: list[str]) -> bool:
        if entry.constant:
            return True
        if recalled and time.thread_time() > self._work_deadline:
            raise InputError("A lorebook's entries call each other for too long. Turn its recursive scanning off.")
        depth = book.scan_depth if entry.scan_depth is None else entry.scan_depth
        texts = [*self._texts[max(len(self._texts) - depth, 0) :], *(() if entry.exclude_recursion else recalled)]
        text = "\n".join(texts)
        folded = text if entry.case_sensitive else text.lower()
        if not any(self._has(key, entry, text, folded) for key in entry.keys):
            return False
        others = [self._has(key, entry, text, folded) for key in entry.secondary_keys if entry.selective]
        return not others or {1: not all(others), 2: not any(others), 3: all(others)}.get(entry.logic, any(others))

    def _has(self, key: str, entry: Entry, text: str, folded: str) -> bool:
        key = self._macros.fill_names(key)
        flags = "" if entry.case_sensitive else "i"
        if slashed := _SLASHED.fullmatch(key):
            return self._matches(slashed[1], regex.sub("[^ims]", "", slashed[2]), text)
        if (key if entry.case_sensitive else key.lower()) in folded:
            if not entry.whole_words or len(key.split()) > 1:  # as in SillyTavern, a phrase matches anywhere
                return True
            return self._matches(_WORD_START + regex.escape(key) + _WORD_END, flags, text)
        return entry.use_regex and self._matches(key, flags, text)

    def _matches(self, pattern: str, flags: str, text: str) -> bool:
        try:
            left = max(self._deadline - time.monotonic(), 0.05)
            return bool(regex.search(f"(?{flags}){pattern}" if flags else pattern, text, timeout=left))
        except regex.error:  # as the V3 specification has it, such a key never matches
            return False
        except TimeoutError:
            raise InputError(f"The lorebook key /{pattern}/ takes too long to match. Change or remove it.") from None
