"""A chat as text-generation-webui's `[user, bot]` rows, which its extensions expect."""

from collections.abc import Sequence
from typing import Final

from modules.chat.attachments import with_attachments
from modules.conversation.chat_formats import Turn
from modules.conversation.splitting import split_thinking
from modules.core.messages import THINK
from modules.extensions.hooks import History
from modules.storage.database import Message, Role

BEFORE_GREETING: Final = "<|BEGIN-VISIBLE-CHAT|>"
ROLES: Final[tuple[Role, Role]] = ("user", "assistant")


def prompt_text(message: Message) -> str:
    """What a later prompt has of a message. Models are trained to see their earlier answers without the thinking."""
    text = split_thinking(message.text)[1] if THINK in message.text and message.role == "assistant" else message.text
    return with_attachments(text, message.attachments)


def as_rows(messages: Sequence[Message]) -> History:
    history: History = {"internal": [], "visible": []}
    for previous, message in zip([None, *messages], messages, strict=False):
        column = ROLES.index(message.role)
        if not column or previous is None or previous.role == "assistant":
            history["internal"].append([BEFORE_GREETING, ""])
            history["visible"].append(["", ""])
        history["internal"][-1][column], history["visible"][-1][column] = prompt_text(message), message.shown
    return history


def from_rows(rows: Sequence[Sequence[str]]) -> list[Turn]:
    said = (pair for row in rows for pair in zip(ROLES, row, strict=True))
    return [{"role": role, "content": text} for role, text in said if text and text != BEFORE_GREETING]
