"""A limit on how long a model may think."""

from modules.core.messages import END_THINK, THINK
from modules.filters import Filter


class ThinkingBudget(Filter):
    """Closes the thinking block once it has `tokens` tokens."""

    def __init__(self, tokens: int, is_thinking: bool) -> None:
        self.arguments = tokens, is_thinking
        self._left, self._is_thinking, self._is_over = tokens, is_thinking, False
        self._tail = b""
        self._closing: list[int] = []

    def start(self) -> None:
        self._closing = self.vocabulary.spell(f"\n{END_THINK}", specials=True)

    def allowed(self) -> list[int] | None:
        return self.forced()[:1] or None

    def forced(self) -> list[int]:
        return self._closing[-self._left :] if self._is_thinking and self._left <= 0 and not self._is_over else []

    def accept(self, token: int) -> None:
        self._left -= self._is_thinking
        self._tail = self._tail[-len(END_THINK) :] + self.vocabulary.pieces[token]
        self._is_thinking = self._is_thinking or THINK.encode() in self._tail
        self._is_over = self._is_over or END_THINK.encode() in self._tail
