"""From a scene and a branch to a prompt, by way of the extensions."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from modules.chat.attachments import with_attachments
from modules.chat.rows import as_rows, from_rows, prompt_text
from modules.chat.scene import Scene
from modules.conversation.chat_formats import Layout, Turn, chat_format
from modules.conversation.context.characters import card_notes, paragraphs
from modules.conversation.context.lore import Recalled, at_depths, lore_budget, recall, surround
from modules.conversation.context.notes import with_notes
from modules.conversation.prompt import ChatPrompt, count_tokens, name_stops, write_prompt
from modules.core.messages import THINK, Messages
from modules.core.settings import Settings
from modules.errors import ContextError
from modules.extensions import Hooks
from modules.models.context_window import context_limit
from modules.models.local import AnyModel, Model
from modules.storage.database import Attachment, Message


@dataclass(frozen=True)
class Question:
    text: str
    attachments: Sequence[Attachment] = ()


class Composer:
    """Runs the hooks that precede the input's. `asked` is the newest message, which may call up lore."""

    def __init__(
        self, model: AnyModel, scene: Scene, earlier: Sequence[Message], asked: str, settings: Settings
    ) -> None:
        self._model, self.scene, character = model, scene, scene.character
        earlier = [message for message in earlier if not message.hidden]
        self._turns: list[Turn] = [
            {"role": each.role, "content": text, "speaker": each.speaker}
            for each in earlier
            if (text := prompt_text(each))
        ]
        texts = [*(turn["content"] for turn in self._turns), *filter(None, [asked])]
        self.lore, self.dropped_lore = self._recall(texts, settings)
        context = paragraphs(
            character.system_prompt,
            surround(character.description, self.lore),
            scene.persona and f"About {character.user}: {scene.persona}",
        )
        self.hooks = Hooks.in_chat(
            scene.extensions, settings, character.user, character.name, context, character.greeting
        )
        self.hooks.state["mode"] = scene.options.style
        if scene.extensions:
            self.hooks.state["history"] = self.hooks.modify_history(as_rows(earlier))
        self._settings = self.hooks.modify_state()
        if scene.extensions and (rows := self.hooks.state["history"]["internal"]) != as_rows(earlier)["internal"]:
            self._turns = from_rows(rows)
        self.examples = character.examples
        """Empty once they had to make room."""

    @property
    def dropped_examples(self) -> bool:
        return self.examples != self.scene.character.examples

    @property
    def notes(self) -> list[tuple[int, str]]:
        """System texts inside the chat, each with the number of messages that follow it."""
        scene = self.scene
        own = scene.macros.fill(scene.options.note)
        return [*([(scene.options.note_depth, own)] if own else []), *card_notes(scene.card, scene.macros)]

    def write(self, question: Question | None, opening: str = "", for_user: bool = False) -> ChatPrompt:
        """`opening` is what the reply has so far."""
        try:
            return self._write(question, opening, for_user)
        except ContextError:
            if not (question and question.attachments):
                raise
        self._write(Question(question.text), opening, for_user)  # it raises if the attachments are not the cause
        limit = context_limit(self._model, self._settings)
        raise ContextError(
            f"{' and '.join(name for name, _ in question.attachments)} cannot fit in the context of {limit:,} tokens "
            "beside your message. Attach a part of the text, or use a longer context."
        )

    def _write(self, question: Question | None, opening: str, for_user: bool) -> ChatPrompt:
        layout = self._layout(for_user)
        settings = self._settings.adding_stops(*name_stops(layout)).going_on(opening)
        if for_user:  # they are about the model's own replies
            settings = settings.without("forced_prefix", *settings.constraints)
        turns = list(self._turns)
        if question:
            content = with_attachments(question.text, question.attachments)
            turns.append({"role": "user", "content": content, "speaker": layout.user})
        if not for_user:
            asked = turns[-1]["content"] if question else ""
            if (custom := self.hooks.custom_chat_prompt(asked, continues=bool(opening))) is not None:
                form = chat_format(self._model, layout) if isinstance(self._model, Model) else None
                joined = f"{custom} {opening}" if opening and not custom[-1:].isspace() else custom + opening
                values = settings.adding_stops(*(form.stops() if form else ())).model_dump()
                return ChatPrompt(joined, values | {"reply_format": "chat"})
            layout, opening = self._with_bot_prefix(layout, opening)
        if layout.style == "chat-instruct" and isinstance(self._model, Model) and not opening.startswith(THINK):
            opening = f"{layout.user if for_user else layout.speaker or layout.character}: {opening}".removesuffix(" ")

        def attempt() -> ChatPrompt:
            return write_prompt(self._model, self._messages(turns, opening, for_user), settings, layout, drop=True)

        if self.examples:  # they are the first to go
            with suppress(ContextError):
                if not (written := attempt()).dropped_messages:
                    return written
            self.examples = ""
        return attempt()

    def _layout(self, for_user: bool) -> Layout:
        names = user, character = str(self.hooks.state["name1"]), str(self.hooks.state["name2"])
        options, macros = self.scene.options, self.scene.macros
        instruction = (replace(macros, character=user, user=character) if for_user else macros).fill(
            options.instruction
        )
        return Layout(*names, options.style, instruction, self.scene.template, for_user=for_user)

    def _with_bot_prefix(self, layout: Layout, opening: str) -> tuple[Layout, str]:
        line = self.hooks.modify_bot_prefix(label := f"{layout.character}:")
        prefix = line.removeprefix(label)
        if prefix == line and ":" in line:  # an older hook may hand the line to someone else
            speaker, _, prefix = line.partition(":")
            layout = replace(layout, speaker=speaker)
        return layout, " ".join(filter(None, [prefix.strip(" "), opening]))

    def _messages(self, turns: list[Turn], opening: str, for_user: bool) -> Messages:
        options = self.scene.options
        examples = self.examples and f"Examples of how {self.scene.character.name} talks:\n{self.examples}"
        context = paragraphs(str(self.hooks.state["context"]), examples)
        messages = with_notes(turns, context, [*at_depths(self.lore), *self.notes])
        thinking = "auto" if for_user else options.thinking
        return Messages(
            [*messages, *[{"role": "assistant", "content": opening}] * bool(opening)],
            continues=bool(opening),
            template_options={} if thinking == "auto" else {"enable_thinking": thinking == "on"},
            thinking_budget=options.thinking_budget or None,
        )

    def _recall(self, texts: list[str], settings: Settings) -> Recalled:
        budget = lore_budget(context_limit(self._model, settings))
        return recall(self.scene.books, texts, self.scene.macros, partial(count_tokens, self._model), budget)
