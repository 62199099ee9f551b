"""Find the tokens that are matched whole in a text, before the rest of it is merged."""

from collections import defaultdict
from collections.abc import Container, Mapping
from typing import Final

Fragment = str | int
"""Plain text, or an added token."""

_PREFIX_LENGTH: Final = 3
_ASCII_SPACES: Final = " \t\n\v\f\r"


class AddedTokens:
    """Splits as llama.cpp does: at the longest token first, wherever it is, and not from left to right."""

    def __init__(self, ids: Mapping[str, int], right_stripping: Container[str]) -> None:
        """The whitespace after a token in `right_stripping` is dropped."""
        self._ids, self._right_stripping = ids, right_stripping
        # Thousands of reserved tokens begin alike, and one search rules them all out.
        self._by_prefix: defaultdict[str, list[str]] = defaultdict(list)
        for name in ids:
            self._by_prefix[name[:_PREFIX_LENGTH]].append(name)

    def split(self, text: str) -> list[Fragment]:
        present = [
            name for prefix, names in self._by_prefix.items() if prefix in text for name in names if name in text
        ]
        fragments: list[Fragment] = [text]
        for name in sorted(present, key=lambda name: -len(name.encode())):
            fragments = [part for fragment in fragments for part in self._split_at(name, fragment)]
        return fragments

    def _split_at(self, name: str, fragment: Fragment) -> list[Fragment]:
        if isinstance(fragment, int):
            return [fragment]
        first, *others = fragment.split(name)
        parts: list[Fragment] = [first]
        for other in others:
            parts += (self._ids[name], other.lstrip(_ASCII_SPACES) if name in self._right_stripping else other)
        return parts
