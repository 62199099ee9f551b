"""The Chat tab: the transcript and its composer, and the sidebar of characters and chats."""

from collections.abc import AsyncIterator, Callable
from functools import lru_cache
from typing import Any, Final

import gradio as gr

from modules.errors import TokenloomError
from modules.store import Message
from modules.ui.following import Followers, Frame
from modules.ui.rendering import describe_ending, markdown_renderer
from modules.ui.settings_panel import SettingsPanel
from modules.ui.widgets import EVENT, TYPING, widget
from modules.workspace import Workspace
from modules.writer import Writing

_DEFAULT_CHARACTER: Final = "Assistant"
_DRAWN_MESSAGES: Final = 40

Updates = AsyncIterator[dict[Any, Any]]


class ChatTab:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._store, self._chats = workspace, workspace.store, workspace.chats
        self._followers = Followers()
        self._render = markdown_renderer().render
        self._render_stored = lru_cache(maxsize=1024)(self._render)

        async def stop(chat: int) -> None:
            workspace.writer.stop(chat)

        self._transcript = widget("chat.html", ["frames.js", "chat.js"], [stop], elem_id="chat")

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
        self._user.change(self._remember_user, self._user, **TYPING)
        self._new.click(self._open_new, [self._character, self._user], outputs, **EVENT)
        self._character.input(self._open_character, [self._character, self._user, self._list], outputs, **EVENT)
        self._list.input(self._open_chat, self._list, outputs, **EVENT)
        self._transcript.submit(self._act, [self._user, *panel.inputs], outputs, **EVENT)

    def _remember_user(self, user: str) -> None:
        self._store.prefer("user", user)

    async def _open_last(self, request: gr.Request) -> Updates:
        def last() -> int:
            return self._store.preference("chat") or self._chats.create(_DEFAULT_CHARACTER)

        async for update in self._show(request, last):
            yield update

    async def _open_new(self, request: gr.Request, character: str, user: str) -> Updates:
        async for update in self._show(
            request, lambda: self._chats.create(character or _DEFAULT_CHARACTER, user or "")
        ):
            yield update

    async def _open_character(self, request: gr.Request, character: str, user: str, shown: int) -> Updates:
        def latest() -> int:
            theirs = [chat.id for chat in self._store.conversations("chat") if chat.character == character]
            return shown if shown in theirs else theirs[0] if theirs else self._chats.create(character, user or "")

        async for update in self._show(request, latest):
            yield update

    async def _open_chat(self, request: gr.Request, chat: int) -> Updates:
        async for update in self._show(request, lambda: chat):
            yield update

    async def _act(self, request: gr.Request, event: gr.EventData, user: str, *values: Any) -> Updates:
        intent, user = event._data, user or ""
        chat = intent["chat"]

        def act() -> Writing | None:
            if intent["action"] == "send":
                return self._chats.send(chat, intent["text"], user, self._panel.read(values))
            if intent["action"] == "regenerate":
                return self._chats.regenerate(chat, user, self._panel.read(values))
            if intent["action"] == "version":
                self._chats.show_version(chat, intent["message"])
            return None

        async for update in self._show(request, lambda: chat, act, intent):
            yield update

    async def _show(
        self,
        request: gr.Request,
        choose: Callable[[], int],
        act: Callable[[], Writing | None] = lambda: None,
        intent: Frame | None = None,
    ) -> Updates:
        """Open a chat, act on it, and follow its reply if one is being written."""
        intent = intent or {}
        answer = {"request": intent.get("request")}
        try:
            chat = self._store.conversation(choose()).id
            self._store.prefer("chat", chat)
        except TokenloomError as error:
            shown = self._store.preference("chat")
            yield {self._transcript: answer | {"error": str(error)}} | (self._sidebar(shown) if shown else {})
            return
        try:
            writing = act()
        except TokenloomError as error:
            writing, answer = None, answer | {"error": str(error), "accepted": False}
        count = intent.get("count", _DRAWN_MESSAGES)
        frames = self._followers.follow(
            request.session_hash, writing or self._workspace.writer.writing(chat), self._drawer(chat, count)
        )
        first = True
        async for frame in frames:
            if frame is None:
                yield {self._transcript: gr.skip()}
                return
            sidebar = self._sidebar(chat) if (first and not writing) or not frame.get("busy") else {}
            yield {self._transcript: frame | answer} | sidebar
            first = False

    def _drawer(self, chat: int, count: int) -> Callable[[Writing | None], Frame]:
        @lru_cache(maxsize=1)
        def stored(live_message: int | None) -> Frame:
            """Read again only when a reply begins or ends."""
            messages = self._store.branch(chat, count + 1)
            drawn = [self._message(chat, message) for message in messages[-count:]]
            character = self._store.conversation(chat).character
            return {"chat": chat, "character": character, "messages": drawn, "more": len(messages) > count}

        def draw(writing: Writing | None) -> Frame:
            if writing and writing.plan:
                live = {"id": writing.plan.message, "html": self._render(writing.shown)}
                return stored(writing.plan.message) | {"live": live}
            return stored(-1 if writing else None) | {"waiting": bool(writing) and not self._workspace.host.model}

        return draw

    def _message(self, chat: int, message: Message) -> Frame:
        return {
            "id": message.id,
            "role": message.role,
            "speaker": message.speaker,
            "html": self._render_stored(message.shown),
            "ending": describe_ending(message.details),
            "error": message.details.get("error"),
            "versions": self._store.children(chat, message.parent),
        }

    def _characters(self) -> list[str]:
        return list(self._workspace.content.listing("character"))

    def _sidebar(self, shown: int) -> dict[Any, Any]:
        chats = self._store.conversations("chat")
        character = self._store.conversation(shown).character
        listed = [chat for chat in chats if chat.title or chat.id == shown]
        choices = [(f"{chat.character}: {chat.title or 'new chat'}", chat.id) for chat in listed]
        return {
            self._list: gr.update(choices=choices, value=shown),
            self._character: gr.update(choices=self._characters(), value=character),
        }
