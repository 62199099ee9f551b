"""A message's parts in its row: the text has a column of its own, and the other parts are JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, Final

from modules.core.messages import Attachment, Image, OtherPart, Part, Reasoning, Text, ToolCall, ToolResult

Content = str | Sequence[Part]
"""A text stands for that one part."""

NO_PARTS: Final = "[]"
_KINDS: Final[Mapping[str, Any]] = {
    "reasoning": Reasoning,
    "attachment": Attachment,
    "image": Image,
    "tool_call": ToolCall,
    "tool_result": ToolResult,
    "other": OtherPart,
}
_NAMES: Final = {kind: name for name, kind in _KINDS.items()}
_AFTER_THE_TEXT: Final = (ToolCall,)


def to_columns(content: Content, shown: Content | None) -> tuple[str, str, str, str | None]:
    """Return `text`, `parts`, `shown` and `shown_parts`. The last is None where it would repeat `parts`."""
    text, parts = _split(content)
    shown_text, shown_parts = (text, parts) if shown is None else _split(shown)
    return text, parts, shown_text, None if shown_parts == parts else shown_parts


def from_columns(text: str, parts: str) -> tuple[Part, ...]:
    if parts == NO_PARTS:  # the usual case, kept quick for long chats
        return (Text(text),)
    others = [_KINDS[fields.pop("type")](**fields) for fields in json.loads(parts)]
    before = [part for part in others if not isinstance(part, _AFTER_THE_TEXT)]
    return (*before, Text(text), *(part for part in others if isinstance(part, _AFTER_THE_TEXT)))


def _split(content: Content) -> tuple[str, str]:
    if isinstance(content, str):
        return content, NO_PARTS
    others = [
        {"type": _NAMES[type(part)], **(part._asdict() if isinstance(part, Attachment) else asdict(part))}
        for part in content
        if not isinstance(part, Text)
    ]
    return "\n".join(part.text for part in content if isinstance(part, Text)), json.dumps(others)
