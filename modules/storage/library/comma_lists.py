"""Lists as they are typed into one line, such as an entry's keys: `lamp, /a{1,2}/, "Smith, John"`."""

import re
from collections.abc import Iterable
from typing import Final

_QUOTED: Final = r'"((?:[^"]|"")*)"'
_PATTERN: Final = r"/(?:\\.|[^/\\])+/[dgimsuy]*"
_ITEM: Final = re.compile(rf"\s*(?:{_QUOTED}\s*(?:,|$)|({_PATTERN})\s*(?:,|$)|([^,]*),?)")


def split_list(text: str) -> list[str]:
    """Split at commas, but not inside double quotes or a regular expression."""
    items = (quoted.replace('""', '"') or pattern or plain for quoted, pattern, plain in _ITEM.findall(text))
    return list(filter(None, map(str.strip, items)))


def join_list(items: Iterable[str]) -> str:
    """Return the text that `split_list` reads back as these items."""

    def written(item: str) -> str:
        is_plain = re.fullmatch(_PATTERN, item) or not ("," in item or item.startswith(('"', "/")))
        return item if is_plain else '"' + item.replace('"', '""') + '"'

    return ", ".join(map(written, items))
