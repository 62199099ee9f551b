"""`no_repeat_ngram_size`: an index of what has followed each run of tokens, so a step costs the same at any length."""

import copy
from collections.abc import Sequence
from typing import Self

_Followers = dict[tuple[int, ...], frozenset[int]]


class Ngrams:
    def __init__(self, size: int, prompt: Sequence[int]) -> None:
        self._context = size - 1
        followers: dict[tuple[int, ...], set[int]] = {}
        for end in range(self._context, len(prompt)):
            followers.setdefault(tuple(prompt[end - self._context : end]), set()).add(prompt[end])
        self._in_prompt = followers  # copies share it
        self._in_reply: _Followers = {}
        self._tail = tuple(prompt[max(len(prompt) - self._context, 0) :])

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._in_reply = dict(self._in_reply)
        return twin

    def banned(self) -> set[int]:
        return {*self._in_prompt.get(self._tail, ()), *self._in_reply.get(self._tail, ())}

    def accept(self, token: int) -> None:
        if len(self._tail) == self._context:
            self._in_reply[self._tail] = self._in_reply.get(self._tail, frozenset()) | {token}
            self._tail = (*self._tail, token)[1:]
        else:
            self._tail = (*self._tail, token)
