"""The prompt for a text that may be far longer than the context: memory, lore, the newest text, and notes in it."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from typing import Final

import regex

from modules.conversation.context.lore import at_depths, recall_for, surround
from modules.conversation.context.macros import Macros
from modules.core.messages import guess_tokens
from modules.core.settings import Settings
from modules.errors import ContextError
from modules.models.context_window import context_limit, prompt_room
from modules.models.model import Model
from modules.notebook.options import StoryOptions
from modules.storage.library.lorebooks import Entry, Lorebook

_DROPPED_TOGETHER: Final = 0.25  # of the room, so that the prompt's start stays the same for a long while
_SHORTEST_STRETCH, _LONGEST_STRETCH = 60, 2000  # characters
_BLOCK, _BLOCKS_KEPT = 20_000, 512
_LEAST_TEXT, _LEAST_REPLY = 256, 16  # tokens
_LONGEST_TOKEN: Final = 8  # characters, on average
_SCANNED: Final = 30_000
_AS_MESSAGES: Final = regex.compile(r"(?rs)(?<!\S).{1,1000}|.{1,1000}")  # a lorebook's scan depth counts these
_BREAKS: Final = (re.compile(r"\n+"), re.compile(r"[.!?。](?=\s)"), re.compile(r"\S(?=\s)"))


@dataclass(frozen=True)
class StoryPrompt:
    prompt: str
    settings: Settings
    """With the room that the prompt leaves."""
    tokens: int
    limit: int | None
    cut: int
    """Where in the text the model's view begins."""
    dropped_tokens: int
    lore: Sequence[Entry]
    dropped_lore: Sequence[str]


def build_prompt(
    model: Model, text: str, options: StoryOptions, books: Sequence[Lorebook], settings: Settings
) -> StoryPrompt:
    count, limit = model.count_tokens, context_limit(model, settings)
    latest = _AS_MESSAGES.findall(text[-_SCANNED:])[::-1] if books else []
    lore, dropped_lore = recall_for(model, settings, books, latest, Macros("{{char}}", "{{user}}"))
    opening = surround(options.memory, lore)
    notes = [(options.note_depth, options.note.strip()), *at_depths(lore)]

    def prompt_from(cut: int) -> str:
        return (f"{opening}\n\n" if opening else "") + _with_notes(text[cut:], notes)

    settings, cut, dropped = settings.model_copy(update={"truncation_length": 0}), 0, 0
    if not limit:
        return StoryPrompt(prompt := prompt_from(0), settings, count(prompt), None, 0, 0, lore, dropped_lore)
    pinned = count(prompt_from(len(text)))
    # The reply's reserve gives way until the text has half of what is left, and no less than some sentences.
    least = min(limit // 3, _LEAST_TEXT, count(text[-_LEAST_TEXT * _LONGEST_TOKEN :]))
    room = max(prompt_room(limit, settings), (limit + pinned) // 2, pinned + least)
    if pinned + least + min(settings.max_new_tokens, _LEAST_REPLY) > limit and (opening or any(n for _, n in notes)):
        parts = {"memory": [options.memory], "lore": [each.content for each in lore], "author's note": [options.note]}
        sizes = (f"the {name} has {sum(map(count, texts)):,}" for name, texts in parts.items() if any(texts))
        raise ContextError(
            f"The context of {limit:,} tokens has no room for the newest text and the reply, because "
            f"{', and '.join(sizes)}. Shorten that, or use a longer context."
        )
    for cut, dropped in _cuts(model, text, max(room - pinned, 1)):  # noqa: B007
        if (size := count(prompt := prompt_from(cut))) <= room:
            break
    if size >= limit:
        raise ContextError(f"The context of {limit:,} tokens cannot hold the newest text and the reply.")
    settings = settings.model_copy(update={"max_new_tokens": min(settings.max_new_tokens, limit - size)})
    return StoryPrompt(prompt, settings, size, limit, cut, dropped, lore, dropped_lore)


def _with_notes(text: str, notes: Sequence[tuple[int, str]]) -> str:
    """Insert each note as a line before that many of the last lines. The line that is being written is never split."""
    if not any(note for _, note in notes):
        return text
    starts = [line.start() for line in re.finditer(r"^(?=.*\S)|^.*\Z", text, re.MULTILINE)]
    starts = list(dict.fromkeys(starts))
    placed = [(starts[max(len(starts) - max(depth, 1), 0)], note) for depth, note in notes if note]
    for start, note in sorted(placed, key=lambda pair: -pair[0]):
        text = f"{text[:start]}{note}\n{text[start:]}"
    return text


def _stretches(model: Model, text: str, size: int) -> list[tuple[int, int]]:
    """Count the characters and tokens of each stretch of the text. Counts are cached, a block at a time."""
    if model.vocabulary:
        tokenizer = model.vocabulary.tokenizer
        counting = partial(_measure, lambda stretch: len(tokenizer.encode(stretch)))
        measure = model.vocabulary.cached("stretches", lambda: lru_cache(maxsize=_BLOCKS_KEPT)(counting))
        return [stretch for block in _split(text, _BLOCK) for stretch in measure(block, size)]
    sample = text[:_LONGEST_STRETCH]  # a remote server is not asked about each
    ratio = model.count_tokens(sample) / max(guess_tokens(sample), 1)
    return _measure(lambda stretch: round(guess_tokens(stretch) * ratio), text, size)


def _measure(count: Callable[[str], int], text: str, size: int) -> list[tuple[int, int]]:
    return [(len(stretch), count(stretch)) for stretch in _split(text, size)]


def _split(text: str, size: int) -> list[str]:
    starts = (_break_after(text, place, size // 2) for place in range(size, len(text) - size // 2, size))
    return [text[start:end] for start, end in pairwise([0, *starts, len(text)])]


def _cuts(model: Model, text: str, room: int) -> Iterator[tuple[int, int]]:
    """Yield places to begin at, with the tokens before each, from the first that may fit.

    More text does not move them.
    """
    stretches = _stretches(model, text, min(max(room // 8, _SHORTEST_STRETCH), _LONGEST_STRETCH))
    starts = [0, *accumulate(characters for characters, _ in stretches[:-1])]
    before = [0, *accumulate(tokens for _, tokens in stretches)]
    step = max(int(room * _DROPPED_TOGETHER), 1)
    excess = before[-1] - room - step // 4  # the splits cost a few tokens
    for dropped in range(max(-(-excess // step) * step, 0), before[-2], step):
        index = bisect_left(before, dropped)
        yield starts[index], before[index]
    start = starts[-1]
    while True:  # a text of many tokens to a character, in a small context
        yield start, before[-2] + model.count_tokens(text[starts[-1] : start])
        if start >= len(text) - 1:
            return
        start = (start + len(text)) // 2


def _break_after(text: str, place: int, reach: int) -> int:
    found = (pattern.search(text, place, place + reach) for pattern in _BREAKS)
    return next((match.end() for match in found if match), place)
