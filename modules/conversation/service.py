"""The chat service, for the page, the APIs and Python: it takes messages, and yields the reply's typed events."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from modules.conversation.chat_formats import Layout, chat_format
from modules.conversation.context.chat_context import ChatContext
from modules.conversation.context.lore import at_depths, recall_for
from modules.conversation.context.notes import with_notes
from modules.conversation.extension_history import as_rows, from_rows
from modules.conversation.prompt import ChatPrompt, build_prompt
from modules.conversation.reply_reader import ChatReader
from modules.core.messages import THINK, Chat, Message
from modules.core.settings import Settings
from modules.errors import ContextError, InputError
from modules.extensions import Extension, Hooks
from modules.filters import Filter
from modules.generation.loop import Generation, Request, start_generation
from modules.models.context_window import context_limit
from modules.models.model import Model


class ChatTurn:
    """One reply to a chat. Making it recalls the lore, and runs the extensions' hooks that come before the input's."""

    def __init__(
        self,
        model: Model,
        chat: Chat,
        settings: Settings,
        context: ChatContext | None = None,
        extensions: Sequence[Extension] = (),
        shown: Sequence[str] | None = None,
    ) -> None:
        """`shown` has each message as the page shows it. With it, the hooks for the page's own chats run too."""
        self._model, self._chat, self._is_on_page = model, chat, shown is not None
        self.context = context = context or ChatContext()
        self._earlier = list(chat.messages)
        if chat.continues and self._earlier[-1].role != "assistant":
            raise InputError("continue_ needs the last message to be the assistant's.")
        self._so_far = self._earlier.pop().raw_text if chat.continues else None
        self.question = self._earlier.pop() if self._earlier and self._earlier[-1].role == "user" else None
        texts = [message.prompt_text for message in self._earlier] if context.has_lore else []
        texts += [self.question.text] if self.question else []
        self.lore, self.dropped_lore = recall_for(model, settings, context.books, texts, context.macros)
        character, system_text = context.character, context.system_text(self.lore)
        self.hooks = Hooks.in_chat(
            extensions, settings, character.user, character.name, system_text, character.greeting
        )
        rows = as_rows(self._earlier, shown) if extensions and shown is not None else None
        if rows is not None:
            self.hooks.state |= {"mode": context.style, "history": self.hooks.modify_history(rows)}
        self._settings = self.hooks.modify_state()
        if rows is not None and (kept := self.hooks.state["history"]["internal"]) != as_rows(self._earlier)["internal"]:
            self._earlier = from_rows(kept)
        self.dropped_examples = False
        """Whether the character's example dialogue had to make room in the last prompt."""

    def ask(self, text: str) -> None:
        """Give the user's newest message another text."""
        self.question = self.question and self.question.with_text(text)

    def modify_input(self) -> None:
        """Run the input modifiers on the user's newest message, once on all of its text."""
        if self.question and self._so_far is None and self.hooks.having("input_modifier"):
            self.ask(self.hooks.modify_input(self.question.text))

    def build_prompt(self, for_user: bool = False) -> ChatPrompt:
        """With `for_user`, the model is to write the user's message, of which the reply so far is the start."""
        question = self.question
        try:
            return self._build(question, for_user)
        except ContextError:
            if not (question and question.attachments):
                raise
        self._build(Message.of("user", question.text), for_user)  # it raises if the attachments are not the cause
        raise ContextError(
            f"{' and '.join(name for name, _ in question.attachments)} cannot fit in the context of "
            f"{context_limit(self._model, self._settings):,} tokens beside your message. Attach a part of the text, or "
            "use a longer context."
        )

    def start(
        self, prompt: ChatPrompt | None = None, filters: Sequence[Filter] = (), shown: str | None = None
    ) -> Generation:
        """Start the reply. Each Reply has `events` and a `message`. `shown` is the reply so far, after extensions."""
        prompt = prompt or self.build_prompt()
        hooks = Hooks.of((), prompt.settings) if prompt.is_for_user else self.hooks
        reader = partial(ChatReader, self._chat, prompt, shown)
        request = Request([prompt.prompt], prompt.settings, hooks)
        return start_generation(self._model, request, [[*prompt.filters, *filters]], make_reader=reader)

    def _build(self, question: Message | None, for_user: bool) -> ChatPrompt:
        layout, opening = self._layout(for_user), self._so_far or ""
        settings = self._settings.adding_stops(*layout.name_stops)
        if self._so_far is not None:
            settings = settings.going_on(opening)
        if for_user:  # a prefix and constraints are meant for the model's own replies
            settings = settings.without("forced_prefix", *settings.constraints)
        elif self._is_on_page:
            asked = question.prompt_text if question else ""
            if (custom := self.hooks.custom_chat_prompt(asked, continues=bool(opening))) is not None:
                return self._custom_prompt(custom, opening, settings, layout)
            layout, opening = self._with_bot_prefix(layout, opening)
        if (
            layout.style == "chat-instruct"
            and not self._model.capabilities.own_template
            and not opening.startswith(THINK)
        ):
            opening = f"{layout.user if for_user else layout.speaker or layout.character}: {opening}".removesuffix(" ")
        turns = [*self._earlier, *([replace(question, speaker=question.speaker and layout.user)] if question else [])]
        begun = [Message.of("assistant", opening)] if opening or self._chat.continues else []

        def attempt(with_examples: bool) -> ChatPrompt:
            self.dropped_examples = bool(self.context.character.examples) and not with_examples
            first = self.context.with_examples(system_text) if with_examples else system_text
            messages = with_notes(turns, first, [*at_depths(self.lore), *self.context.notes])
            chat = replace(self._chat, messages=[*messages, *begun], continues=bool(begun))
            return build_prompt(self._model, chat, settings, layout, drop=self._is_on_page)

        system_text = str(self.hooks.state["context"]).strip()
        if self.context.character.examples:  # examples are dropped before any message is
            if not (self._is_on_page or settings.truncation_length):
                return attempt(with_examples=True)
            with suppress(ContextError):
                if not (prompt := attempt(with_examples=True)).dropped_messages:
                    return prompt
        return attempt(with_examples=False)

    def _layout(self, for_user: bool) -> Layout:
        return self.context.layout(str(self.hooks.state["name1"]), str(self.hooks.state["name2"]), for_user)

    def _custom_prompt(self, custom: str, opening: str, settings: Settings, layout: Layout) -> ChatPrompt:
        form = None if self._model.capabilities.own_template else chat_format(self._model, layout)
        settings = settings.adding_stops(*(form.stops() if form else ())).model_copy(update={"reply_format": "chat"})
        return ChatPrompt(
            f"{custom} {opening}" if opening and not custom[-1:].isspace() else custom + opening, settings
        )

    def _with_bot_prefix(self, layout: Layout, opening: str) -> tuple[Layout, str]:
        line = self.hooks.modify_bot_prefix(label := f"{layout.character}:")
        prefix = line.removeprefix(label)
        if prefix == line and ":" in line:  # an older hook may hand the line to someone else
            speaker, _, prefix = line.partition(":")
            layout = replace(layout, speaker=speaker)
        return layout, " ".join(filter(None, [prefix.strip(" "), opening]))
