"""Every reply format, by the name that the setting `reply_format` takes."""

from collections.abc import Mapping
from typing import Final, NamedTuple, Self

from modules.core.messages import END_THINK, THINK
from modules.core.settings import Settings
from modules.errors import InputError
from modules.reply_formats.call_format import CallFormat
from modules.reply_formats.hermes import HERMES
from modules.reply_formats.llama import BARE_JSON, LLAMA
from modules.reply_formats.mistral import MISTRAL, MISTRAL_LIST

# A chat template gets the first whose sign it has.
CALL_FORMATS: Final[Mapping[str, CallFormat]] = {
    "hermes": HERMES,
    "mistral": MISTRAL,
    "mistral_list": MISTRAL_LIST,
    "llama": LLAMA,
    "bare_json": BARE_JSON,
}
NAMES: Final = ("text", "chat", *CALL_FORMATS)
"""`text` has no markup. `chat` may begin with reasoning, and each of the others adds tool calls to that."""
MARKERS: Final = frozenset({THINK, END_THINK}.union(*(each.markers for each in CALL_FORMATS.values())))


class ReplyFormat(NamedTuple):
    """How to read one reply."""

    name: str
    is_constrained: bool = False
    """Whether a grammar makes it either calls or an answer, so that a marker inside the answer is only text."""

    @classmethod
    def of(cls, settings: Settings) -> Self:
        if settings.reply_format not in NAMES:
            raise InputError(f"reply_format should be one of {', '.join(NAMES)}, not {settings.reply_format!r}.")
        return cls(settings.reply_format, is_constrained=bool(settings.constraints))


def taught_by(template: str) -> str | None:
    """Return the name of the format of calls that a chat template teaches, if we can read it."""
    if "tools" not in template or "tool_calls" not in template or "<arg_key>" in template:  # <arg_key> is GLM's format
        return None
    signs = ((name, each.template_sign) for name, each in CALL_FORMATS.items())
    return next((name for name, sign in signs if sign and sign in template), None)
