"""The Chat tab: the transcript and its composer, and the sidebar of characters and chats."""

from collections.abc import Callable
from functools import lru_cache
from html import escape
from typing import Any, Final

import gradio as gr

from modules.errors import TokenloomError
from modules.store import Message
from modules.ui.following import Frame, next_frame, progress
from modules.ui.rendering import describe_ending, markdown_renderer
from modules.ui.settings_panel import SettingsPanel
from modules.ui.widgets import EVENT, TYPING, static, widget
from modules.workspace import Workspace

_DEFAULT_CHARACTER: Final = "Assistant"
_DRAWN_MESSAGES: Final = 40

Updates = dict[Any, Any]


class ChatTab:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._store, self._chats = workspace, workspace.store, workspace.chats
        self._render = markdown_renderer().render
        self._render_stored = lru_cache(maxsize=1024)(self._render)

        async def stop(chat: int) -> None:
            workspace.writer.stop(chat)

        async def follow(seen: Frame) -> Frame:
            await next_frame(workspace.writer.latest(seen["chat"]), seen)
            return self._frame(seen["chat"], seen["count"], seen.get("live"))

        self._transcript = widget(static("chat.html"), ["frames.js", "chat.js"], [stop, follow], elem_id="chat")

    def build_sidebar(self) -> None:
        self._new = gr.Button("New chat", variant="primary")
        self._character = gr.Dropdown(self._characters(), label="Character", filterable=False)
        self._user = gr.Textbox(label="Your name", placeholder="You", max_lines=1)
        self._list = gr.Radio([], label="Chats", elem_id="chat-list")

    def connect(self, page: gr.Blocks, panel: SettingsPanel) -> None:
        self._panel = panel
        outputs = [self._transcript, self._character, self._list]
        page.load(lambda: self._store.preference("user", ""), None, self._user, **EVENT)
        page.load(self._open_last, None, outputs, **EVENT)
        self._user.change(lambda user: self._store.prefer("user", user), self._user, **TYPING)
        self._new.click(self._open_new, [self._character, self._user], outputs, **EVENT)
        self._character.input(self._open_character, [self._character, self._user, self._list], outputs, **EVENT)
        self._list.input(lambda chat: self._open(lambda: chat), self._list, outputs, **EVENT)
        self._transcript.submit(self._act, [self._user, *panel.inputs], outputs, **EVENT)

    def _open_last(self) -> Updates:
        return self._open(lambda: self._store.preference("chat") or self._chats.create(_DEFAULT_CHARACTER))

    def _open_new(self, character: str, user: str) -> Updates:
        return self._open(lambda: self._chats.create(character or _DEFAULT_CHARACTER, user or ""))

    def _open_character(self, character: str, user: str, shown: int) -> Updates:
        theirs = [chat.id for chat in self._store.conversations("chat") if chat.character == character]
        if shown in theirs:  # the event also fires when the focus merely leaves
            return {self._transcript: gr.skip()}
        return self._open(lambda: theirs[0] if theirs else self._chats.create(character, user or ""))

    def _open(self, choose: Callable[[], int]) -> Updates:
        try:
            return self._show(choose(), _DRAWN_MESSAGES, {})
        except TokenloomError as error:
            shown = self._store.preference("chat")
            return self._show(shown, _DRAWN_MESSAGES, {"error": str(error)}) if shown else self._refusal(error, None)

    def _act(self, event: gr.EventData, user: str, *values: Any) -> Updates:
        intent, user = event._data, user or ""
        chat, ticket = intent["chat"], intent["request"]
        try:
            if intent["action"] == "send":
                self._chats.send(chat, intent["text"], user, self._panel.read(values), ticket)
            elif intent["action"] == "regenerate":
                self._chats.regenerate(chat, user, self._panel.read(values), ticket)
            elif intent["action"] == "version":
                self._chats.show_version(chat, intent["message"])
            return self._show(chat, intent["count"], {"request": ticket})
        except TokenloomError as error:
            return self._refusal(error, ticket)

    def _refusal(self, error: TokenloomError, ticket: object) -> Updates:
        return {self._transcript: {"request": ticket, "error": str(error)}}

    def _show(self, chat: int, count: int, answer: Frame) -> Updates:
        character = self._store.conversation(chat).character
        self._store.prefer("chat", chat)
        listed = [each for each in self._store.conversations("chat") if each.title or each.id == chat]
        choices = [(f"{each.character}: {each.title or 'new chat'}", each.id) for each in listed]
        return {
            self._transcript: self._frame(chat, count) | answer,
            self._list: gr.update(choices=choices, value=chat),
            self._character: gr.update(choices=list(dict.fromkeys([*self._characters(), character])), value=character),
        }

    def _frame(self, chat: int, count: int, known_live: int | None = None) -> Frame:
        """While the browser already has the live message's place, only its text is sent."""
        writing = self._workspace.writer.latest(chat)
        frame = progress(writing, self._workspace.host) | {"chat": chat}
        if writing and frame["live"]:
            frame["html"] = self._render(writing.shown)
            if frame["live"] == known_live:
                return frame
        messages = self._store.branch(chat, count + 1)
        drawn = [self._message(chat, message) for message in messages[-count:]]
        character = self._store.conversation(chat).character
        return frame | {"character": character, "messages": drawn, "more": len(messages) > count}

    def _message(self, chat: int, message: Message) -> Frame:
        return {
            "id": message.id,
            "role": message.role,
            "speaker": message.speaker,
            # What the user typed is shown as typed: Markdown would eat a path's backslashes.
            "html": escape(message.shown) if message.role == "user" else self._render_stored(message.shown),
            "ending": describe_ending(message.details),
            "error": message.details.get("error"),
            "versions": self._store.children(chat, message.parent),
        }

    def _characters(self) -> list[str]:
        return list(self._workspace.content.listing("character"))
