"""The left sidebar: search, open, rename, pin and delete the chats, or the documents of the open tab."""

from collections.abc import Mapping
from functools import partial
from typing import Final

from modules.core.files import as_text
from modules.errors import InputError
from modules.notebook.revisions import Revisions
from modules.storage.database import Conversation
from modules.storage.database.purging import KEPT_DAYS
from modules.storage.database.search import search, search_texts
from modules.ui.shared.following import Frame
from modules.ui.shared.widgets import answering, widget, within_folder
from modules.workspace.workspace import Workspace

_LONGEST_TITLE: Final = 200


def build_chat_list(workspace: Workspace) -> None:
    store, revisions = workspace.store, Revisions(workspace.store)

    @answering
    def listing(intent: Frame) -> Frame:
        kind, count, row = intent["kind"], intent["count"], partial(_row, store.character_names())
        if query := as_text(intent["query"]).strip():
            texts = ((each, revisions.after(each.head).text) for each in store.conversations(kind))
            hits = search(store, query, count + 1) if kind == "chat" else search_texts(texts, query, count + 1)
            rows = [row(hit.chat) | {"message": hit.message, "excerpt": hit.excerpt} for hit in hits[:count]]
            return {"chats": rows, "more": len(hits) > count}
        chats = store.conversations(kind, most=count + 1)
        return {
            "chats": list(map(row, chats[:count])),
            "more": len(chats) > count,
            "deleted": list(map(row, store.conversations(kind, deleted=True))),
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
        if intent.get("deleted"):
            workspace.writer.finish(chat)
        if "deleted" in intent:
            store.set_deleted(chat, intent["deleted"])

    widget("chat_list/chat_list", within_folder(store, [listing, mark]), elem_id="chat-list")


def _row(names: Mapping[str, str], chat: Conversation) -> Frame:
    fields = {name: getattr(chat, name) for name in ("id", "kind", "title", "pinned", "updated")}
    return fields | {"character": names.get(chat.character, chat.character)}
