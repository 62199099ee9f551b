"""Delete for good: a message or a chat whose time is up, and every copy that Tokenloom made of its text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Final

import regex

from modules.chat.chats import title_from, title_of
from modules.core.openai_messages import from_openai
from modules.engine.disk_cache import clear_states
from modules.replies.receipts import Receipt, load_receipt, purge_prompt
from modules.storage.database import Store, StoredMessage, purging

_MUST_COMPACT: Final = "must_compact"  # stored, so that a crash or a full disk only delays it


def purge(store: Store, state_dir: Path) -> None:
    """Erase the deleted text that is due.

    The copies go first, so that a purge that is cut short is finished by the next.
    """
    cutoff = purging.cutoff(store)
    for chat, expired in purging.expired_messages(store, cutoff).items():
        _erase_from_receipts(store, chat, expired)
        _erase_from_title(store, chat, [each.message for each in expired])
    if purging.has_expired_text(store, cutoff):
        clear_states(state_dir)
    with store.transaction():
        if purging.delete_expired(store, cutoff):
            store.prefer(_MUST_COMPACT, True)
    if store.preference(_MUST_COMPACT):
        store.compact()
        store.prefer(_MUST_COMPACT, False)


def _erase_from_receipts(store: Store, chat: int, expired: Sequence[purging.Expired]) -> None:
    """Erase each prompt that holds the text, whole, because a template, macro or extension may have reworded it.

    A reply had the message in its prompt if it followed it. An edit copies such replies to another branch with their
    receipts, and there the text gives them away.
    """
    followers = {reply for each in expired for reply in each.descendants}
    texts = [(each.deleted, part) for each in expired for part in _searchable_parts(each.message)]
    select = "SELECT id, created FROM messages JOIN receipts ON message = id WHERE conversation = ?"
    for reply, created in store.query(select, chat):
        parts = [part for deleted, part in texts if created <= deleted]
        if reply in followers or (parts and _holds_any(load_receipt(store, reply), parts)):
            purge_prompt(store, reply)


def _erase_from_title(store: Store, chat: int, messages: Sequence[StoredMessage]) -> None:
    """Remake a title that came from an erased message, from the first that is left."""
    derived = {title for each in messages for title in (title_from(each.text), title_of(each.displayed))}
    if (title := store.conversation(chat).title) and title in derived:
        first = next((each for each in store.branch(chat) if each.role == "user"), None)
        store.set_title(chat, title_of(first.displayed) if first else "")


def _searchable_parts(message: StoredMessage) -> list[str]:
    """Return the reasoning and the answer apart, because a prompt may have only the answer."""
    parts = [message.message.reasoning, message.text, *(text for _, text in message.attachments)]
    return [_words(part) for part in parts if part.strip()]


def _holds_any(receipt: Receipt, parts: Sequence[str]) -> bool:
    """Search its prompt. A remote model's `prompt_text` is JSON, with escapes, so its messages are searched too."""
    messages = receipt.prompt["messages"] if isinstance(receipt.prompt, dict) else []
    prompt = _words(" ".join([receipt.prompt_text, *(each.text for each in from_openai(messages))]))
    return any(part in prompt for part in parts)


def _words(text: str) -> str:
    """Return words and signs, each between single spaces, so that a search ignores layout and matches whole words."""
    return " ".join(["", *regex.findall(r"\w+|\S", text), ""])
