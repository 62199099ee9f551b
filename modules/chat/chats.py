"""Start stored chats, set their options, and ask the chat service for text in them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from textwrap import shorten
from typing import Any

from modules.chat.options import INHERITED, ChatOptions
from modules.chat.setup import ChatSetups
from modules.conversation.prompt import ChatPrompt
from modules.conversation.service import ChatTurn
from modules.conversation.thinking_budget import ThinkingBudget
from modules.core.messages import Attachment, Chat, Message, Part, Text
from modules.core.settings import Settings
from modules.errors import InputError
from modules.filters.resuming import require_allowed
from modules.models.context_window import encode_prompt, require_text
from modules.models.model import Model
from modules.replies.receipts import load_tokens
from modules.replies.tokens import alternatives_for, fork
from modules.replies.writer import ENDED, UNFINISHED, Plan, Writer, Writing, withheld_text
from modules.reply_formats.reply_parser import read_parts, with_opened_reasoning
from modules.storage.database import Store, StoredMessage

_AddReply = Callable[[Sequence[Part]], int]
"""Stores a reply that begins with these parts, and returns its id."""


class Chats:
    """Starts replies in stored chats.

    An `opening` is the raw text that a reply is to start with. A `request_id` is as in `Writer.start`.
    """

    def __init__(self, store: Store, writer: Writer, setups: ChatSetups) -> None:
        self._store, self._writer, self._setups = store, writer, setups

    def create(self, character: str) -> int:
        self._setups.card(character)
        with self._store.transaction():
            chat = self._store.create("chat", character, self._store.preference("chat_options"))
            self._greet(chat)
        return chat

    def discard_if_untouched(self, chat: int) -> None:
        """Delete a chat that was never begun, so that trying out characters does not fill the list."""
        with self._store.transaction():
            conversation = self._store.conversation(chat)
            is_marked = conversation.title or conversation.pinned or conversation.options.keys() - INHERITED
            if not is_marked and all("greeting" in message.details for message in self._store.below(chat, None)):
                self._store.set_deleted(chat, True, discarded=True)

    def set_options(self, chat: int, changes: Mapping[str, Any]) -> None:
        """Change some options. Only what changed is given, so that two tabs do not undo each other."""
        with self._store.transaction():
            options = ChatOptions.parse(self._store.conversation(chat).options | dict(changes))
            self._store.set_options(chat, options.model_dump(exclude_defaults=True))
            inherited = options.model_dump(include=changes.keys() & INHERITED)
            self._store.prefer("chat_options", self._store.preference("chat_options", {}) | inherited)
            if changes.keys() & {"persona", "user"}:
                self._greet_again(chat)

    def send(
        self,
        chat: int,
        text: str,
        opening: str,
        settings: Settings,
        request_id: object = None,
        attachments: Sequence[Attachment] = (),
    ) -> Writing:
        """Add a user's message, and answer it. Nothing is stored until it is known to fit."""
        if not require_text(text).strip() and not attachments:
            raise InputError("Write a message first.")

        def begin(model: Model) -> Plan:
            earlier = self._store.branch(chat)
            turn = self.turn(model, chat, earlier, settings, question_of(text, attachments), opening)
            said, shown = turn.hooks.modify_chat_input(text)
            turn.ask(said)

            def add(begun: Sequence[Part]) -> int:
                contents = (question_of(each, attachments).parts for each in (said, shown))
                parent, names = earlier[-1].id if earlier else None, turn.context.character
                asked = self._store.add(chat, parent, "user", names.user, *contents)
                if not self._store.conversation(chat).title:
                    self._store.set_title(chat, title_of(question_of(shown, attachments)))
                return self._store.add(chat, asked, "assistant", names.name, begun, details=UNFINISHED)

            return _plan(model, turn, add)

        return self._writer.start(chat, begin, request_id)

    def regenerate(
        self, chat: int, opening: str, settings: Settings, request_id: object = None, message: int | None = None
    ) -> Writing:
        """Write another version of a reply, or an answer to a user's message. The last one, unless one is named."""

        def begin(model: Model) -> Plan:
            if not (earlier := self._asking(chat, message)):
                raise InputError("There is no reply to regenerate yet. Send a message first.")
            turn = self.turn(model, chat, earlier, settings, opening=opening)
            return _plan(model, turn, self._adding(chat, earlier[-1].id, turn.context.character.name))

        return self._writer.start(chat, begin, request_id)

    def resend(
        self, chat: int, message: int, text: str, opening: str, settings: Settings, request_id: object = None
    ) -> Writing:
        """Add a version of a user's message with other words, and answer that. One that is refused is not stored."""
        old = self._store.message(chat, message)
        if not require_text(text).strip() and not old.attachments:
            raise InputError("Write a message first.")
        if text == old.text:
            return self.regenerate(chat, opening, settings, request_id, message)

        def begin(model: Model) -> Plan:
            *earlier, old = self._path(chat, message)
            question = old.message.with_text(text)
            turn = self.turn(model, chat, earlier, settings, question, opening)

            def add(begun: Sequence[Part]) -> int:
                asked = self._store.add(chat, old.parent, old.role, old.speaker, question.parts)
                return self._adding(chat, asked, turn.context.character.name)(begun)

            return _plan(model, turn, add)

        return self._writer.start(chat, begin, request_id)

    def continue_reply(
        self, chat: int, settings: Settings, request_id: object = None, message: int | None = None
    ) -> Writing:
        """Continue the last reply from its very end, and past a stop of the user's that ended it."""

        def begin(model: Model) -> Plan:
            earlier = self._store.branch(chat)
            if not earlier or earlier[-1].role != "assistant" or message not in (None, earlier[-1].id):
                raise InputError("Only a reply at the end of the chat can be continued.")
            last = earlier.pop()
            withheld = withheld_text(self._store, last, settings)
            turn = self.turn(model, chat, earlier, settings, opening=last.message.raw_text + withheld)
            tokens = [token for token in load_tokens(self._store, last.id) if token.start < token.end]
            return replace(_plan(model, turn, lambda _: last.id, last.displayed.raw_text + withheld), tokens=tokens)

        return self._writer.start(chat, begin, request_id)

    def branch(
        self, chat: int, message: int, index: int, rank: int | None, settings: Settings, request_id: object = None
    ) -> Writing:
        """Write a version of a reply that has another token in one place, as in `fork`."""

        def begin(model: Model) -> Plan:
            *earlier, old = self._path(chat, message)
            start, lead, tokens, is_over = fork(load_tokens(self._store, old.id), index, rank)
            kept = old.message.raw_text[:start]
            if lead and model.vocabulary:
                require_allowed(settings, model.vocabulary, kept, lead)
            chosen = settings.model_copy(update={"max_new_tokens": 0}) if is_over else settings
            turn = self.turn(model, chat, earlier, chosen, opening=kept + lead)
            plan = _plan(model, turn, self._adding(chat, old.parent, old.speaker))
            return replace(plan, tokens=tokens, details={**plan.details, **(ENDED if is_over else {})})

        return self._writer.start(chat, begin, request_id)

    def impersonate(self, chat: int, typed: str, settings: Settings, request_id: object = None) -> Writing:
        """Write the user's next message, or the rest of it. It is not stored."""

        def begin(model: Model) -> Plan:
            turn = self.turn(model, chat, self._store.branch(chat), settings, opening=typed.strip(), for_user=True)
            begun = Message.of("assistant", typed.strip())
            return Plan(turn.start(turn.build_prompt(for_user=True)), begun=(begun, begun))

        return self._writer.start(chat, begin, request_id)

    def last_prompt(self, model: Model, chat: int, settings: Settings) -> ChatPrompt:
        """Return the prompt that Regenerate would use."""
        return self.turn(model, chat, self._asking(chat, None), settings).build_prompt()

    def turn(
        self,
        model: Model,
        chat: int,
        earlier: Sequence[StoredMessage],
        settings: Settings,
        question: Message | None = None,
        opening: str = "",
        for_user: bool = False,
    ) -> ChatTurn:
        """Prepare a reply to stored messages, and to a `question` that is not stored yet."""
        is_asked = question is None and not for_user and bool(earlier) and earlier[-1].role == "user"
        setup = self._setups.of(chat, len(earlier) - is_asked)  # so a stored question gets the macros that it first had
        # Models are trained to see their earlier answers without the reasoning.
        kept = [each for each in earlier if not each.hidden and (each.text or each.attachments)]
        messages = [each.message.without_reasoning() for each in kept]
        messages += [replace(question, speaker=setup.context.character.user)] if question else []
        messages += [Message.of("assistant", opening)] if opening else []
        thinking = "auto" if for_user else setup.options.thinking
        request = Chat(
            messages,
            continues=bool(opening),
            template_options={} if thinking == "auto" else {"enable_thinking": thinking == "on"},
            thinking_budget=setup.options.thinking_budget or None,
        )
        extensions = self._setups.extensions
        shown = [each.displayed.raw_text for each in kept] if extensions else []
        return ChatTurn(model, request, settings, setup.context, extensions, shown)

    def _adding(self, chat: int, parent: int | None, speaker: str) -> _AddReply:
        return lambda begun: self._store.add(chat, parent, "assistant", speaker, begun, details=UNFINISHED)

    def _asking(self, chat: int, message: int | None) -> list[StoredMessage]:
        """Return the branch up to a user's message, or up to the one that a reply answers."""
        path = self._path(chat, message)
        return path[:-1] if path and path[-1].role == "assistant" else path

    def _path(self, chat: int, message: int | None) -> list[StoredMessage]:
        return self._store.path_to(self._store.message(chat, message).id) if message else self._store.branch(chat)

    def _greet(self, chat: int) -> None:
        character = self._setups.of(chat).context.character
        added = [
            self._store.add(chat, None, "assistant", character.name, read_parts(greeting), details={"greeting": index})
            for index, greeting in enumerate(character.greetings)
        ]
        self._store.set_head(chat, min(added, default=None))

    def _greet_again(self, chat: int) -> None:
        """Rewrite the greetings of a chat that has not begun, so that they follow the user's name."""
        if not self._store.newest(chat, "user"):
            greetings = dict(enumerate(self._setups.of(chat).context.character.greetings))
            for message in self._store.below(chat, None):
                if text := greetings.get(message.details.get("greeting", -1)):
                    self._store.write(message.id, read_parts(text), None, message.details)


def question_of(text: str, attachments: Sequence[Attachment] = ()) -> Message:
    return Message("user", (*attachments, Text(text)))


def title_of(message: Message) -> str:
    return title_from(message.text.strip() or " ".join(name for name, _ in message.attachments))


def title_from(text: str) -> str:
    return shorten(text[:200], 60, placeholder="…").strip("…") or text.strip()[:60]


def _plan(model: Model, turn: ChatTurn, add: _AddReply, shown: str | None = None) -> Plan:
    """Start a turn's generation, and say how to store it. `shown` is the reply so far, as the page shows it."""
    prompt = turn.build_prompt()
    prompt = replace(prompt, settings=prompt.settings.model_copy(update={"logprobs": alternatives_for(model)}))
    if model.capabilities.disk_cache:
        model.keep_on_disk(encode_prompt(model.require_vocabulary().tokenizer, prompt.prompt, prompt.settings))
    texts = prompt.so_far, prompt.so_far if shown is None else with_opened_reasoning(shown, prompt.is_thinking)
    raw, displayed = (Message("assistant", read_parts(text)) for text in texts)
    return Plan(
        generation=turn.start(prompt, shown=shown),
        add_messages=lambda: [add(raw.parts)],
        details={
            "dropped_messages": prompt.dropped_messages,
            "dropped_examples": turn.dropped_examples,
            "dropped_lore": len(turn.dropped_lore),
        },
        begun=(raw, displayed),
        thinking=next((each.arguments for each in prompt.filters if isinstance(each, ThinkingBudget)), None),
    )
