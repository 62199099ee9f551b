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
    """Backtracks from banned phrases. In free text it bans the phrase's first token, which gives the best prose.

    Under a constraint, that could rule out the only clean reply. So there it searches depth-first: it bans the last
    token, and steps further back from each dead end. If that finds no way out, the constraint wins.
    """

    def __init__(self, phrases: Phrases) -> None:
        self._phrases = phrases
        self._held: list[_Held] = []
        self._banned: dict[int, list[int]] = {}  # by position in the reply
        self._tolerated: set[int] = set()
        self._searching_since = -1  # the position of the phrase that a search is trying to avoid
        self._dead_ends = 0
        self._pending = False

    def banned(self, state: DecodeState) -> Sequence[int]:
        return self._banned.get(state.generated, ())

    def veto(self, state: DecodeState, token: int) -> DecodeState | None:
        """Return the state to backtrack to if the token cannot be accepted, and else None."""
        if token in self.banned(state):
            return self.retreat(state)
        if not self._phrases or token in state.tokenizer.ends:
            return None
        tokens = [*(held.token for held in self._held), token]
        pieces = [state.tokenizer.piece(each) for each in tokens]
        start, self._pending = self._phrases.match(pieces, from_start=state.generated == len(self._held))
        if start is None or state.generated in self._tolerated:
            return None
        if state.generated > self._searching_since + _WINDOW or not self._dead_ends:
            self._searching_since, self._dead_ends = state.generated, 0
        index = len(self._held) if state.is_constrained else start
        return self._ban(self._rewind(state, index), tokens[index])

    def retreat(self, state: DecodeState) -> DecodeState:
        """Step back from a dead end, where every token is banned. Returns the state to go on from."""
        self._dead_ends += 1
        if self._held and self._dead_ends <= _MOST_DEAD_ENDS:
            token = self._held[-1].token
            return self._ban(self._rewind(state, len(self._held) - 1), token)
        self._tolerated.add(self._searching_since)
        self._banned, self._dead_ends = {}, 0
        return self._rewind(state, 0)

    def accept(self, state: DecodeState, token: int, piece_of: Callable[[], Piece]) -> list[Piece]:
        """Accept a token, and return the pieces that can no longer be retracted."""
        if not self._phrases or not (self._pending or state.is_constrained):
            return [*self.release(), piece_of()]
        before = state.copy()
        self._held.append(_Held(token=token, before=before, piece=piece_of()))
        return self.release(0 if self._pending else len(self._held) - _WINDOW)

    def release(self, count: int | None = None) -> list[Piece]:
        count = len(self._held) if count is None else max(count, 0)
        released, self._held = self._held[:count], self._held[count:]
        return [held.piece for held in released]

    def _rewind(self, state: DecodeState, index: int) -> DecodeState:
        state = self._held[index].before if index < len(self._held) else state
        del self._held[index:]
        return state

    def _ban(self, state: DecodeState, token: int) -> DecodeState:
        self._banned = {at: tokens for at, tokens in self._banned.items() if at <= state.generated}
        self._banned.setdefault(state.generated, []).append(token)
        return state
