"""`forced_prefix`: the reply begins with a given text."""

from collections.abc import Sequence

from modules.filters.filter import Filter


class ForcedPrefix(Filter):
    def __init__(self, tokens: Sequence[int], heal: bool) -> None:
        """With `heal`, the last token may be any that begins with it, so that `Answer: ` can go on as ` yes`."""
        self._tokens, self._heal = list(tokens), heal

    def allowed(self) -> list[int]:
        if len(self._tokens) > 1 or not self._heal or self._tokens[0] in self.vocabulary.specials:
            return self._tokens[:1]
        pieces, specials = self.vocabulary.pieces, self.vocabulary.specials
        start = pieces[self._tokens[0]]
        return [token for token, piece in enumerate(pieces) if piece.startswith(start) and token not in specials]

    def accept(self, token: int) -> None:
        self._tokens = self._tokens[1:]

    def forced(self) -> list[int]:
        return self._tokens[:-1] if self._heal else self._tokens[:]
