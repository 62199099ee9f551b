"""What a user can do in a chat."""

from collections.abc import Sequence
from textwrap import shorten
from typing import Any, Final

from modules.chat.characters import Character, load_character
from modules.chat.formats import Turn, chat_format
from modules.chat.prompt import fit_chat
from modules.content import Content
from modules.context import Prompt, require_text, with_bos
from modules.errors import InputError
from modules.extensions import Extension, Hooks
from modules.extensions.hooks import History
from modules.model import Model
from modules.settings import Settings
from modules.store import Message, Store
from modules.text_generation import generate_reply
from modules.writer import Plan, Writer, Writing

_BEFORE_GREETING: Final = "<|BEGIN-VISIBLE-CHAT|>"  # what extensions expect in the greeting's row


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

    def _plan(self, model: Model, chat: int, typed: str | None, user: str, settings: Settings) -> Plan:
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
        prompt, dropped, stops = _write_prompt(model, hooks, text, settings)
        overrides: dict[str, Any] = {"stop": (*settings.stop, *stops)}
        if not isinstance(prompt, str) and settings.truncation_length:  # it fits already, and must not be cut again
            budget = min(settings.max_new_tokens, settings.truncation_length - len(prompt))
            overrides |= {"truncation_length": 0, "max_new_tokens": budget}
        generation = generate_reply(model, prompt, extensions=hooks, **settings.model_dump() | overrides)

        with self._store.transaction():
            parent = earlier[-1].id if earlier else None
            asked = question.id if question else self._store.add(chat, parent, "user", character.user, text, shown)
            if not conversation.title:
                self._store.set_title(chat, shorten(shown[:200], 60, placeholder="…").strip("…") or shown[:60])
            message = self._store.add(chat, asked, "assistant", character.name)
        return Plan(generation, message, {"model": model.name, "dropped_messages": dropped}, trim=True)

    def _prepare_hooks(
        self, character: Character, earlier: list[Message], settings: Settings
    ) -> tuple[Hooks, Settings]:
        names = {"name1": character.user, "name2": character.name}
        state = settings.as_fields() | names | {"context": character.context, "greeting": character.greeting}
        hooks = Hooks(self._extensions, state | {"mode": "chat"}, is_chat=True)
        hooks.state["history"] = hooks.modify_history(_history(earlier))
        return hooks, hooks.modify_state()


def _write_prompt(model: Model, hooks: Hooks, text: str, settings: Settings) -> tuple[Prompt, int, list[str]]:
    """The prompt, how many messages it leaves out, and the stops that it implies."""
    user, character = str(hooks.state["name1"]), str(hooks.state["name2"])
    layout = chat_format(model, user, character)
    speakers = [f"\n{user}:", f"\n{character}:"]
    if (custom := hooks.custom_chat_prompt(text)) is not None:
        return custom, 0, [*speakers, *layout.stops()]
    label = f"{character}:"
    line = hooks.modify_bot_prefix(label)

    def encode(turns: list[Turn]) -> list[int]:
        return with_bos(model.tokenizer, layout.encode(turns, label, line), settings)

    turns = [*_turns(hooks.state["history"]), Turn("user", text)]
    prompt = fit_chat(model, str(hooks.state["context"]), turns, encode, settings)
    return prompt.tokens, prompt.dropped_messages, [*speakers, *layout.stops()]


def _history(messages: list[Message]) -> History:
    history: History = {"internal": [], "visible": []}
    for previous, message in zip([None, *messages], messages, strict=False):
        column = int(message.role == "assistant")
        if not column or previous is None or previous.role == "assistant":
            history["internal"].append([_BEFORE_GREETING, ""])
            history["visible"].append(["", ""])
        history["internal"][-1][column], history["visible"][-1][column] = message.text, message.shown
    return history


def _turns(history: History) -> list[Turn]:
    rows = history["internal"]
    turns = (turn for user, bot in rows for turn in (Turn("user", user), Turn("assistant", bot)))
    return [turn for turn in turns if turn.text and turn.text != _BEFORE_GREETING]
