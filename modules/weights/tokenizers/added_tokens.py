"""Find the tokens that are matched whole in a text, before the rest of it is merged."""

import re
from collections import defaultdict
from collections.abc import Container, Mapping
from typing import Final

Fragment = str | int
"""Plain text, or an added token."""

_PREFIX_LENGTH: Final = 3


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
            pattern = re.compile(re.escape(name) + (r"\s*" if name in self._right_stripping else ""), re.ASCII)
            fragments = [part for fragment in fragments for part in _split(fragment, pattern, self._ids[name])]
        return fragments


def _split(fragment: Fragment, pattern: re.Pattern[str], token: int) -> list[Fragment]:
    if isinstance(fragment, int):
        return [fragment]
    return [part for text in pattern.split(fragment) for part in (token, text)][1:]
