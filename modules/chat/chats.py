"""Start chats, set their options, and ask the model for text in them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from textwrap import shorten
from typing import Any

from modules.chat.composing import Composer, Question
from modules.chat.options import INHERITED, ChatOptions
from modules.chat.scene import Scenes
from modules.conversation.prompt import ChatPrompt
from modules.conversation.thinking_budget import ThinkingBudget
from modules.core.messages import THINK
from modules.core.settings import Settings
from modules.errors import InputError
from modules.filters.resuming import require_allowed
from modules.models.context_window import encode_prompt, require_text
from modules.models.local import AnyModel, Model
from modules.replies.receipts import load_tokens
from modules.replies.tokens import alternatives_for, fork
from modules.replies.writer import ENDED, UNFINISHED, Plan, Writer, Writing, withheld_text
from modules.storage.database import Attachment, Message, Store
from modules.text_generation import generate_reply


class Chats:
    """An `opening` is what a reply is to start with. A `ticket` is the asker's mark, as in `Writer.start`."""

    def __init__(self, store: Store, writer: Writer, scenes: Scenes) -> None:
        self._store, self._writer, self._scenes = store, writer, scenes

    def create(self, character: str) -> int:
        self._scenes.card(character)
        with self._store.transaction():
            chat = self._store.create("chat", character, self._store.preference("chat_options"))
            self._greet(chat)
        return chat

    def discard_if_untouched(self, chat: int) -> None:
        """So that trying out characters does not fill the list."""
        with self._store.transaction():
            conversation = self._store.conversation(chat)
            is_marked = conversation.title or conversation.pinned or conversation.options.keys() - INHERITED
            if not is_marked and all("greeting" in message.details for message in self._store.below(chat, None)):
                self._store.set_deleted(chat, True, discarded=True)

    def set_options(self, chat: int, changes: Mapping[str, Any]) -> None:
        """Only what changed is given, so that two tabs do not undo each other."""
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
        ticket: object = None,
        attachments: Sequence[Attachment] = (),
    ) -> Writing:
        """Nothing is stored until the message is known to fit, so a refused one can stay in its box."""
        if not require_text(text).strip() and not attachments:
            raise InputError("Write a message first.")

        def begin(model: AnyModel) -> Plan:
            earlier = self._store.branch(chat)
            composer = self.composer(model, chat, earlier, text, settings)
            said, shown = composer.hooks.modify_chat_input(text)

            def store(begun: str) -> int:
                names = composer.scene.character
                asked = self._store.add(chat, _last(earlier), "user", names.user, said, shown, attachments=attachments)
                if not self._store.conversation(chat).title:
                    self._store.set_title(chat, title_from(shown.strip() or " ".join(name for name, _ in attachments)))
                return self._store.add(chat, asked, "assistant", names.name, begun, details=UNFINISHED)

            return self._plan(model, composer, composer.write(Question(said, attachments), opening), opening, store)

        return self._writer.start(chat, begin, ticket)

    def regenerate(
        self, chat: int, opening: str, settings: Settings, ticket: object = None, message: int | None = None
    ) -> Writing:
        """Write another version of a reply, or an answer to a user's message. The last one, unless one is named."""

        def begin(model: AnyModel) -> Plan:
            if not (earlier := self._asking(chat, message)):
                raise InputError("There is no reply to regenerate yet. Send a message first.")
            composer, written = self._answer(model, chat, earlier, opening, settings)

            def store(begun: str) -> int:
                speaker = composer.scene.character.name
                return self._store.add(chat, earlier[-1].id, "assistant", speaker, begun, details=UNFINISHED)

            return self._plan(model, composer, written, opening, store)

        return self._writer.start(chat, begin, ticket)

    def resend(
        self, chat: int, message: int, text: str, opening: str, settings: Settings, ticket: object = None
    ) -> Writing:
        """Add a version of a user's message with other words, and answer that. One that is refused is not stored."""
        old = self._store.message(chat, message)
        if not require_text(text).strip() and not old.attachments:
            raise InputError("Write a message first.")
        if text == old.text:
            return self.regenerate(chat, opening, settings, ticket, message)

        def begin(model: AnyModel) -> Plan:
            *earlier, old = self._path(chat, message)
            composer, written = self._answer(
                model, chat, [*earlier, old._replace(text=text, hidden=False)], opening, settings
            )

            def store(begun: str) -> int:
                asked = self._store.add(chat, old.parent, old.role, old.speaker, text, attachments=old.attachments)
                speaker = composer.scene.character.name
                return self._store.add(chat, asked, "assistant", speaker, begun, details=UNFINISHED)

            return self._plan(model, composer, written, opening, store)

        return self._writer.start(chat, begin, ticket)

    def continue_reply(
        self, chat: int, settings: Settings, ticket: object = None, message: int | None = None
    ) -> Writing:
        """Continue the last reply from its very end, and past a stop of the user's that ended it."""

        def begin(model: AnyModel) -> Plan:
            earlier = self._store.branch(chat)
            if not earlier or earlier[-1].role != "assistant" or message not in (None, earlier[-1].id):
                raise InputError("Only a reply at the end of the chat can be continued.")
            last = earlier.pop()
            withheld = withheld_text(last.details, settings)
            opening, shown = last.text + withheld, last.shown + withheld
            composer, written = self._answer(model, chat, earlier, opening, settings)
            tokens = [token for token in load_tokens(self._store, last.id) if token.start < token.end]
            return replace(self._plan(model, composer, written, opening, lambda _: last.id, shown), tokens=tokens)

        return self._writer.start(chat, begin, ticket)

    def branch(
        self, chat: int, message: int, index: int, rank: int | None, settings: Settings, ticket: object = None
    ) -> Writing:
        """Write a version of a reply that has another token in one place, as in `fork`."""

        def begin(model: AnyModel) -> Plan:
            *earlier, old = self._path(chat, message)
            start, lead, tokens, is_over = fork(load_tokens(self._store, old.id), index, rank)
            opening = old.text[:start] + lead
            if lead and isinstance(model, Model):
                require_allowed(settings, model.vocabulary, old.text[:start], lead)
            chosen = settings.model_copy(update={"max_new_tokens": 0}) if is_over else settings
            composer, written = self._answer(model, chat, earlier, opening, chosen)

            def store(begun: str) -> int:
                return self._store.add(chat, old.parent, "assistant", old.speaker, begun, details=UNFINISHED)

            plan = self._plan(model, composer, written, opening, store)
            return replace(plan, tokens=tokens, details={**plan.details, **(ENDED if is_over else {})})

        return self._writer.start(chat, begin, ticket)

    def last_prompt(self, model: AnyModel, chat: int, settings: Settings) -> ChatPrompt:
        """The one that Regenerate would use."""
        return self._answer(model, chat, self._asking(chat, None), "", settings)[1]

    def impersonate(self, chat: int, typed: str, settings: Settings, ticket: object = None) -> Writing:
        """Write the user's next message, or the rest of it. It is not stored."""

        def begin(model: AnyModel) -> Plan:
            composer = self.composer(model, chat, self._store.branch(chat), typed, settings)
            written = composer.write(None, typed.strip(), for_user=True)
            generation = generate_reply(model, written.prompt, **written.settings)
            return Plan(generation, trim=True, begun=(typed.strip(), typed.strip()))

        return self._writer.start(chat, begin, ticket)

    def composer(self, model: AnyModel, chat: int, earlier: list[Message], asked: str, settings: Settings) -> Composer:
        return Composer(model, self._scenes.of(chat, len(earlier)), earlier, asked, settings)

    def _answer(
        self, model: AnyModel, chat: int, path: list[Message], opening: str, settings: Settings
    ) -> tuple[Composer, ChatPrompt]:
        """The prompt that a stored question had when it was sent."""
        is_asked = bool(path) and path[-1].role == "user" and not path[-1].hidden
        question = Question(path[-1].text, path[-1].attachments) if is_asked else None
        composer = self.composer(model, chat, path[: len(path) - is_asked], question.text if question else "", settings)
        return composer, composer.write(question, opening)

    def _plan(
        self,
        model: AnyModel,
        composer: Composer,
        written: ChatPrompt,
        opening: str,
        store: Callable[[str], int],
        shown: str | None = None,
    ) -> Plan:
        if isinstance(model, Model) and model.keeps_states:
            model.keep_on_disk(encode_prompt(model.tokenizer, written.prompt, Settings.parse(written.settings)))
        settings = written.settings | {"logprobs": alternatives_for(model)}
        generation = generate_reply(
            model, written.prompt, extensions=composer.hooks, filters=written.filters, **settings
        )
        # A block that the template opened becomes part of the message, which then stands on its own.
        opened = f"{THINK}\n" if written.is_thinking and THINK not in opening else ""
        dropped = {
            "dropped_messages": written.dropped_messages,
            "dropped_examples": composer.dropped_examples,
            "dropped_lore": len(composer.dropped_lore),
        }
        begun = opened + opening, opened + (opening if shown is None else shown)
        thinking = next((each.arguments for each in written.filters if isinstance(each, ThinkingBudget)), None)
        return Plan(generation, lambda: [store(begun[0])], dropped, trim=True, begun=begun, thinking=thinking)

    def _asking(self, chat: int, message: int | None) -> list[Message]:
        """The branch up to a user's message, or up to the one that a reply answers."""
        path = self._path(chat, message)
        return path[:-1] if path and path[-1].role == "assistant" else path

    def _path(self, chat: int, message: int | None) -> list[Message]:
        return self._store.path_to(self._store.message(chat, message).id) if message else self._store.branch(chat)

    def _greet(self, chat: int) -> None:
        character = self._scenes.of(chat).character
        added = [
            self._store.add(chat, None, "assistant", character.name, greeting, details={"greeting": index})
            for index, greeting in enumerate(character.greetings)
        ]
        self._store.set_head(chat, min(added, default=None))

    def _greet_again(self, chat: int) -> None:
        """Until the chat has begun, its greetings follow the user's name."""
        if not self._store.newest(chat, "user"):
            greetings = dict(enumerate(self._scenes.of(chat).character.greetings))
            for message in self._store.below(chat, None):
                if text := greetings.get(message.details.get("greeting", -1)):
                    self._store.write(message.id, text, text, message.details)


def title_from(text: str) -> str:
    return shorten(text[:200], 60, placeholder="…").strip("…") or text.strip()[:60]


def _last(messages: Sequence[Message]) -> int | None:
    return messages[-1].id if messages else None
