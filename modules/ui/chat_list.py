"""The left sidebar: search, open, rename, pin and delete the chats, or the documents of the open tab."""

from collections.abc import Mapping
from functools import partial
from typing import Final

from modules.documents.revisions import Revisions
from modules.errors import InputError
from modules.files import as_text
from modules.store import Conversation, Store
from modules.store.purging import KEPT_DAYS
from modules.store.search import search, search_texts
from modules.ui.following import Frame
from modules.ui.widgets import answering, static, widget

_LONGEST_TITLE: Final = 200


def build_chat_list(store: Store) -> None:
    revisions = Revisions(store)

    @answering
    def listing(intent: Frame) -> Frame:
        kind, row = intent["kind"], partial(_row, store.character_names())
        if query := as_text(intent["query"]).strip():
            texts = ((each, revisions.after(each.head).text) for each in store.conversations(kind))
            hits = search(store, query) if kind == "chat" else search_texts(texts, query)
            return {"chats": [row(hit.chat) | {"message": hit.message, "excerpt": hit.excerpt} for hit in hits]}
        chats = store.conversations(kind, most=intent["count"] + 1)
        return {
            "chats": list(map(row, chats[: intent["count"]])),
            "more": len(chats) > intent["count"],
            "deleted": [row(chat) for chat in store.conversations(kind, deleted=True) if chat.title or kind != "chat"],
            "days": KEPT_DAYS,
        }

    @answering
    def mark(intent: Frame) -> None:
        chat = store.conversation(intent["chat"]).id
        if "title" in intent:
            if not (title := " ".join(as_text(intent["title"]).split())[:_LONGEST_TITLE]):
                raise InputError("A name cannot be empty.")
            store.set_title(chat, title)
        if "pinned" in intent:
            store.set_pinned(chat, intent["pinned"])
        if "deleted" in intent:
            store.set_deleted(chat, intent["deleted"])

    widget(static("chat-list.html"), ["chat-list.js"], [listing, mark], elem_id="chat-list")


def _row(names: Mapping[str, str], chat: Conversation) -> Frame:
    fields = {name: getattr(chat, name) for name in ("id", "kind", "title", "pinned", "updated")}
    return fields | {"character": names.get(chat.character, chat.character)}
