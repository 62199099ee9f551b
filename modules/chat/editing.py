"""Change a chat without the model. Nothing is overwritten, and a deletion can be undone."""

from typing import Final

import regex

from modules.chat.setup import ChatSetups
from modules.core.messages import Message, Role
from modules.errors import InputError
from modules.models.context_window import require_text
from modules.replies.writer import Writer
from modules.reply_formats.reply_parser import parts_of
from modules.storage.database import Store, StoredMessage, splicing

# A mark that ends a sentence, with what closes around it. Or an action's last asterisk, or a block of code's fence.
_LAST_ENDING: Final = regex.compile(
    r"""(?r)(?:(?<!^\s*\d+)[.!?…]["'”’»)\]*_~]*|(?<=\w)[*”]+|^```)(?=\s|$)|[。！？]["”」』）]*""", regex.MULTILINE
)


class Editor:
    def __init__(self, store: Store, writer: Writer, setups: ChatSetups) -> None:
        self._store, self._writer, self._setups = store, writer, setups

    def show_version(self, chat: int, message: int) -> None:
        self._store.show_version(chat, self._idle(chat, message).id)

    def reveal(self, chat: int, message: int) -> int | None:
        """Show a message's branch, and return its index there. None while a reply is written, whose branch stays."""
        return None if self._writer.writing(chat) else splicing.reveal(self._store, chat, message)

    def edit(self, chat: int, message: int, text: str) -> None:
        """Add a version of a message. `text` is raw: a reply's has its reasoning in it."""
        original = self._idle(chat, message)
        if not require_text(text).strip() and not original.attachments:
            raise InputError("A message cannot be empty. Delete it instead.")
        if text != original.message.raw_text:
            splicing.reword(self._store, chat, original, [*original.attachments, *parts_of(original.role, text)])

    def trim(self, chat: int, message: int) -> None:
        original = self._idle(chat, message)
        if without_unfinished_sentence(original.message) == original.message:
            raise InputError("This message has no unfinished sentence after a finished one.")
        trimmed = map(without_unfinished_sentence, (original.message, original.displayed))
        splicing.reword(self._store, chat, original, *(each.parts for each in trimmed))

    def insert(self, chat: int, after: int, role: Role, text: str) -> None:
        if not require_text(text).strip() or role not in ("user", "assistant"):
            raise InputError("Write a message first.")
        character = self._setups.of(chat).context.character
        speaker = character.user if role == "user" else character.name
        splicing.insert_after(self._store, chat, self._idle(chat, after).id, role, speaker, parts_of(role, text))

    def hide(self, chat: int, message: int, hidden: bool) -> None:
        self._store.set_hidden(self._store.message(chat, message).id, hidden)

    def delete(self, chat: int, message: int) -> None:
        splicing.delete(self._store, chat, self._idle(chat, message))

    def restore(self, chat: int, message: int) -> None:
        self._writer.require_idle(chat)
        splicing.restore(self._store, chat, message)

    def _idle(self, chat: int, message: int) -> StoredMessage:
        self._writer.require_idle(chat)
        return self._store.message(chat, message)


def without_unfinished_sentence(message: Message) -> Message:
    """Cut a message's text after its last finished sentence. One that has none stays whole."""
    ending = _LAST_ENDING.search(text := message.text)
    return message.with_text(text[: ending.end()]) if ending and text[ending.end() :].strip() else message
