"""The Chat tab: the transcript and its composer. The script sends intents, and each is answered with a frame."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from modules.chat.chats import question_of
from modules.core.files import as_text
from modules.core.messages import Attachment, Message
from modules.errors import InputError, TokenloomError
from modules.replies.writer import Writing
from modules.storage.database import StorageError
from modules.storage.database.intents import is_done, once
from modules.storage.library.cards import DEFAULT_CHARACTER
from modules.ui.chat.frames import ChatFrames
from modules.ui.loom.functions import loom_functions
from modules.ui.settings.values import PageSettings
from modules.ui.shared.field_names import name_fields
from modules.ui.shared.following import Frame, first_token, next_frame
from modules.ui.shared.widgets import answering, widget, within_folder
from modules.workspace.workspace import Workspace


class ChatTab:
    def __init__(self, workspace: Workspace, settings: PageSettings) -> None:
        self._workspace, self._store, self._chats = workspace, workspace.store, workspace.chats
        self._settings = settings
        self._frames = ChatFrames(workspace)

        async def stop(intent: Frame) -> Frame:
            workspace.writer.stop(intent["chat"])
            return {}

        async def follow(seen: Frame) -> Frame:
            await next_frame(workspace.writer.latest(seen["chat"]), seen)
            return await asyncio.to_thread(self._frames.frame, seen)

        async def generate(intent: Frame) -> Frame:
            intent["sent"] = intent["request_id"]
            try:
                writing = await asyncio.to_thread(self._start, intent)
            except TokenloomError as error:
                return await asyncio.to_thread(self._refusal, intent, error)
            workspace.previews.stop_reading()
            if writing:
                await first_token(writing)
            return await asyncio.to_thread(self._frames.frame, intent)

        @answering
        def open_chat(intent: Frame) -> Frame:
            return self._open(intent)

        @answering
        def change(intent: Frame) -> Frame:
            try:
                if intent["action"] != "show":
                    once(self._store, intent.get("request_id"), lambda: self._change(intent))
            except TokenloomError as error:
                return self._refusal(intent, error)
            return self._frames.frame(intent)

        @answering
        def preview(intent: Frame) -> Frame:
            settings = self._settings.read(intent["settings"])
            return asdict(workspace.previews.show(intent["chat"], _question(intent), intent["opening"], settings))

        @answering
        def read_ahead(intent: Frame) -> None:
            workspace.previews.read_ahead(intent["chat"], _question(intent), self._settings.read(intent["settings"]))

        functions: list[Callable[..., Any]] = [stop, follow, generate, open_chat, change, preview, read_ahead]
        functions += loom_functions(workspace, self._frames.tokens)
        widget("chat/tab", within_folder(self._store, functions), elem_id="chat")

    def _open(self, intent: Frame) -> Frame:
        """A given chat, a new one with a given character, or else the last."""
        chat = intent.get("chat")
        if character := intent.get("character") or (intent.get("is_new") and self._usable(intent.get("like"))):
            chat = once(self._store, intent.get("request_id"), lambda: self._chats.create(character))
            if (left := intent.get("leaving")) and self._store.has(left):
                self._chats.discard_if_untouched(left)
        chat = chat or self._last_chat()
        view = intent | {"chat": chat}
        if "message" in intent and (before := self._workspace.editor.reveal(chat, intent["message"])) is not None:
            view["end"] = before + view["count"] // 2
        with suppress(StorageError):  # on a full disk, chats can still be read
            if self._store.preference("chat") != chat:
                self._store.prefer("chat", chat)
        return self._frames.frame(view) | self._frames.about(chat) | {"count": view["count"]}

    def _usable(self, character: str | None) -> str:
        return character if character and self._workspace.content.get("character", character) else DEFAULT_CHARACTER

    def _last_chat(self) -> int:
        if self._store.has(last := self._store.preference("chat")) and not self._store.conversation(last).deleted:
            return int(last)
        newest = max(self._store.conversations("chat"), key=lambda chat: chat.updated, default=None)
        return newest.id if newest else self._chats.create(DEFAULT_CHARACTER)

    def _change(self, intent: Frame) -> None:
        editor, place = self._workspace.editor, (intent["chat"], intent.get("message", 0))
        match intent["action"]:
            case "version":
                editor.show_version(*place)
            case "edit":
                editor.edit(*place, intent["text"])
            case "trim":
                editor.trim(*place)
            case "insert":
                editor.insert(*place, intent["role"], intent["text"])
            case "hide":
                editor.hide(*place, intent["hidden"])
            case "delete":
                editor.delete(*place)
            case "restore":
                editor.restore(*place)

    def _start(self, intent: Frame) -> Writing | None:
        chat, request_id, message, opening = (
            intent["chat"],
            intent["request_id"],
            intent.get("message"),
            intent["opening"],
        )
        if is_done(self._store, request_id):
            return None
        settings = self._settings.read(intent["settings"])
        match intent["action"]:
            case "send":
                return self._chats.send(
                    chat, intent["text"], opening, settings, request_id, _question(intent).attachments
                )
            case "regenerate":
                return self._chats.regenerate(chat, opening, settings, request_id, message)
            case "resend":
                return self._chats.resend(chat, intent["message"], intent["text"], opening, settings, request_id)
            case "continue":
                return self._chats.continue_reply(chat, settings, request_id, message)
            case "branch":
                return self._chats.branch(
                    chat, intent["message"], intent["index"], intent["rank"], settings, request_id
                )
            case "impersonate":
                return self._chats.impersonate(chat, intent["text"], settings, request_id)
        raise InputError("The page is out of date. Reload it.")

    def _refusal(self, intent: Frame, error: TokenloomError) -> Frame:
        """With the chat as it is now, since the cause may be that the tab was behind."""
        frame = self._frames.frame(intent) if self._store.has(intent["chat"]) else {}
        return frame | {"error": name_fields(str(error))}


def _question(intent: Frame) -> Message:
    attachments = [Attachment(as_text(each["name"]), as_text(each["text"])) for each in intent["attachments"]]
    return question_of(as_text(intent["text"]), attachments)
