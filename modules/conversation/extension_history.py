"""A chat as text-generation-webui's `[user, bot]` rows, which its extensions expect."""

from collections.abc import Sequence
from typing import Final, Literal

from modules.core.messages import Message
from modules.extensions.hooks import History

BEFORE_GREETING: Final = "<|BEGIN-VISIBLE-CHAT|>"
ROLES: Final[tuple[Literal["user", "assistant"], ...]] = ("user", "assistant")


def as_rows(messages: Sequence[Message], shown: Sequence[str] | None = None) -> History:
    history: History = {"internal": [], "visible": []}
    for index, message in enumerate(messages):
        if message.role == "user" or not index or messages[index - 1].role == "assistant":
            history["internal"].append([BEFORE_GREETING, ""])
            history["visible"].append(["", ""])
        column = int(message.role == "assistant")
        history["internal"][-1][column] = message.prompt_text
        history["visible"][-1][column] = shown[index] if shown else message.text
    return history


def from_rows(rows: Sequence[Sequence[str]]) -> list[Message]:
    said = (Message.of(role, row[column]) for row in rows for column, role in enumerate(ROLES))
    return [message for message in said if message.text not in ("", BEFORE_GREETING)]
