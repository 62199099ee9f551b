"""Split a command line into words, the same on every system."""

import re
from typing import Final

from modules.errors import InputError

_QUOTED: Final = r""""([^"]*)"|(?<!\w)'([^']*)'"""
_WORD: Final = re.compile(rf"""(?:{_QUOTED}|(?<=\w)'|[^\s"'])+|(?P<unclosed>["'].*)""")


def split_words(text: str) -> list[str]:
    """Split at spaces outside quotes. A backslash, and an apostrophe as in O'Brien, are ordinary characters."""
    words = list(_WORD.finditer(text))
    if unclosed := next((word[0] for word in words if word["unclosed"]), None):
        raise InputError(f"a quote is not closed: {unclosed.split()[0]}")
    return [re.sub(_QUOTED, r"\1\2", word[0]) for word in words]
