"""Banned phrases: hold tokens back while they could be part of one, and take them back when they are."""

from collections.abc import Callable, Sequence
from typing import Final, NamedTuple

from modules.engine.banned_phrases import Phrases
from modules.engine.decode_state import DecodeState
from modules.engine.job import Piece

_WINDOW: Final = 32  # tokens that stay held under a constraint, which may force a phrase well after the last choice
_MOST_DEAD_ENDS: Final = 48


class _Held(NamedTuple):
    token: int
    before: DecodeState
    piece: Piece


class Backtracker:
    """Free text goes back to a phrase's first token, which reads best.

    Under a constraint that could rule out the only clean reply, so there it is a search: ban the last token, and step
    further back from each dead end. If that finds no way out, the constraint wins.
    """

    def __init__(self, phrases: Phrases) -> None:
        self._phrases = phrases
        self._held: list[_Held] = []
        self._banned: dict[int, list[int]] = {}  # by position in the reply
        self._tolerated: set[int] = set()
        self._searching_since = -1  # the position of the phrase that a search is trying to avoid
        self._dead_ends = 0
        self._pending = False

    def banned(self, draft: DecodeState) -> Sequence[int]:
        return self._banned.get(draft.written, ())

    def veto(self, draft: DecodeState, token: int) -> DecodeState | None:
        """The draft to go on from, if the token cannot be accepted."""
        if token in self.banned(draft):
            return self.retreat(draft)
        if not self._phrases or token in draft.tokenizer.ends:
            return None
        tokens = [*(held.token for held in self._held), token]
        pieces = [draft.tokenizer.piece(each) for each in tokens]
        start, self._pending = self._phrases.match(pieces, from_start=draft.written == len(self._held))
        if start is None or draft.written in self._tolerated:
            return None
        if draft.written > self._searching_since + _WINDOW or not self._dead_ends:
            self._searching_since, self._dead_ends = draft.written, 0
        index = len(self._held) if draft.is_constrained else start
        return self._ban(self._rewind(draft, index), tokens[index])

    def retreat(self, draft: DecodeState) -> DecodeState:
        """From a position where every token is banned."""
        self._dead_ends += 1
        if self._held and self._dead_ends <= _MOST_DEAD_ENDS:
            token = self._held[-1].token
            return self._ban(self._rewind(draft, len(self._held) - 1), token)
        self._tolerated.add(self._searching_since)
        self._banned, self._dead_ends = {}, 0
        return self._rewind(draft, 0)

    def accept(self, draft: DecodeState, token: int, piece_of: Callable[[], Piece]) -> list[Piece]:
        """Returns the pieces that can no longer be taken back."""
        if not self._phrases or not (self._pending or draft.is_constrained):
            return [*self.release(), piece_of()]
        before = draft.copy()
        self._held.append(_Held(token, before, piece_of()))
        return self.release(0 if self._pending else len(self._held) - _WINDOW)

    def release(self, count: int | None = None) -> list[Piece]:
        count = len(self._held) if count is None else max(count, 0)
        released, self._held = self._held[:count], self._held[count:]
        return [held.piece for held in released]

    def _rewind(self, draft: DecodeState, index: int) -> DecodeState:
        draft = self._held[index].before if index < len(self._held) else draft
        del self._held[index:]
        return draft

    def _ban(self, draft: DecodeState, token: int) -> DecodeState:
        self._banned = {at: tokens for at, tokens in self._banned.items() if at <= draft.written}
        self._banned.setdefault(draft.written, []).append(token)
        return draft
