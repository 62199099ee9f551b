"""What a user can do in a chat."""

from collections.abc import Sequence
from textwrap import shorten
from typing import Final

from modules.chat.characters import Character, load_character
from modules.chat.formats import chat_format
from modules.chat.prompt import ChatPrompt, write_prompt
from modules.content import Content
from modules.context import require_text
from modules.errors import InputError
from modules.extensions import Extension, Hooks
from modules.extensions.hooks import History
from modules.messages import Messages
from modules.model import AnyModel, Model
from modules.settings import Settings
from modules.store import Message, Store
from modules.text_generation import generate_reply
from modules.writer import Plan, Writer, Writing

_BEFORE_GREETING: Final = "<|BEGIN-VISIBLE-CHAT|>"  # what extensions expect in the greeting's row
_ROLES: Final = ("user", "assistant")


class Chats:
    def __init__(self, store: Store, writer: Writer, content: Content, extensions: Sequence[Extension]) -> None:
        self._store, self._writer, self._content, self._extensions = store, writer, content, extensions

    def create(self, character: str, user: str = "") -> int:
        chosen = load_character(character, self._content, user)
        with self._store.transaction():
            chat = self._store.create("chat", character)
            if chosen.greeting:
                self._store.add(chat, None, "assistant", chosen.name, chosen.greeting)
        return chat

    def send(self, chat: int, text: str, user: str, settings: Settings, ticket: object = None) -> Writing:
        """Nothing is stored until the message is known to fit, so a refused one can stay in its box."""
        if not require_text(text).strip():
            raise InputError("Write a message first.")
        return self._writer.start(chat, lambda model: self._plan(model, chat, text, user, settings), ticket)

    def regenerate(self, chat: int, user: str, settings: Settings, ticket: object = None) -> Writing:
        """Write another version of the last reply. The earlier one stays, as a branch."""
        return self._writer.start(chat, lambda model: self._plan(model, chat, None, user, settings), ticket)

    def show_version(self, chat: int, message: int) -> None:
        self._writer.require_idle(chat)
        self._store.show_version(chat, message)

    def _plan(self, model: AnyModel, chat: int, typed: str | None, user: str, settings: Settings) -> Plan:
        conversation = self._store.conversation(chat)
        character = load_character(conversation.character, self._content, user)
        earlier = self._store.branch(chat)
        if typed is None:
            while earlier and earlier[-1].role == "assistant":
                earlier.pop()
            if not earlier:
                raise InputError("There is no reply to regenerate yet. Send a message first.")
        question = earlier.pop() if typed is None else None

        hooks, settings = self._prepare_hooks(character, earlier, settings)
        text, shown = (question.text, question.shown) if question else hooks.modify_chat_input(typed or "")
        written = _write_prompt(model, hooks, text, settings)
        generation = generate_reply(model, written.prompt, extensions=hooks, **written.settings)

        with self._store.transaction():
            parent = earlier[-1].id if earlier else None
            asked = question.id if question else self._store.add(chat, parent, "user", character.user, text, shown)
            if not conversation.title:
                self._store.set_title(chat, shorten(shown[:200], 60, placeholder="…").strip("…") or shown[:60])
            message = self._store.add(chat, asked, "assistant", character.name)
        return Plan(generation, message, {"model": model.name, "dropped_messages": written.dropped_messages}, trim=True)

    def _prepare_hooks(
        self, character: Character, earlier: list[Message], settings: Settings
    ) -> tuple[Hooks, Settings]:
        hooks = Hooks.in_chat(
            self._extensions, settings, character.user, character.name, character.context, character.greeting
        )
        hooks.state["history"] = hooks.modify_history(_history(earlier))
        return hooks, hooks.modify_state()


def _write_prompt(model: AnyModel, hooks: Hooks, text: str, settings: Settings) -> ChatPrompt:
    names = user, character = str(hooks.state["name1"]), str(hooks.state["name2"])
    settings = settings.adding_stops(f"\n{user}:", f"\n{character}:")
    if (custom := hooks.custom_chat_prompt(text)) is not None:
        stops = chat_format(model, *names).stops() if isinstance(model, Model) else []
        return ChatPrompt(custom, settings.adding_stops(*stops).model_dump())
    line = hooks.modify_bot_prefix(f"{character}:")
    speaker, opening = character, line.removeprefix(f"{character}:")
    if opening == line and ":" in line:  # an older hook may hand the line to someone else
        speaker, _, opening = line.partition(":")
    rows = [*hooks.state["history"]["internal"], [text, opening.strip(" ")]]
    said = [("system", str(hooks.state["context"])), *(pair for row in rows for pair in zip(_ROLES, row, strict=True))]
    messages = [{"role": role, "content": text} for role, text in said if text and text != _BEFORE_GREETING]
    options = {} if speaker == character else {"speaker": speaker}
    return write_prompt(
        model, Messages(messages, continues=bool(rows[-1][1]), template_options=options), settings, names, drop=True
    )


def _history(messages: list[Message]) -> History:
    history: History = {"internal": [], "visible": []}
    for previous, message in zip([None, *messages], messages, strict=False):
        column = int(message.role == "assistant")
        if not column or previous is None or previous.role == "assistant":
            history["internal"].append([_BEFORE_GREETING, ""])
            history["visible"].append(["", ""])
        history["internal"][-1][column], history["visible"][-1][column] = message.text, message.shown
    return history
