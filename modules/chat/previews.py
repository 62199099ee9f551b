"""The prompt for a message that is still being typed: to show it, and to have the model read it early."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from modules.chat.attachments import with_attachments
from modules.chat.chats import Chats
from modules.chat.composing import Composer, Question
from modules.conversation.prompt import count_tokens
from modules.core.settings import Settings
from modules.errors import TokenloomError, UnavailableError
from modules.model_manager.host import ModelHost
from modules.models.context_window import context_limit, encode_prompt
from modules.models.local import AnyModel, Model
from modules.replies.receipts import prompt_as_text
from modules.replies.writer import Writer
from modules.storage.database import Store
from modules.text_generation import Generation, generate_reply


@dataclass(frozen=True)
class Preview:
    cached_text: str
    new_text: str
    tokens: int
    cached_tokens: int | None
    """None where a remote server has the cache, and the counts are estimates."""
    parts: dict[str, int]
    """What the tokens are spent on."""
    reply_tokens: int
    limit: int | None
    dropped_messages: int
    dropped_examples: bool
    lore: list[str]
    dropped_lore: list[str]


class Previews:
    def __init__(self, store: Store, host: ModelHost, writer: Writer, chats: Chats) -> None:
        self._store, self._host, self._writer, self._chats = store, host, writer, chats
        self._lock = threading.Lock()
        self._reading: Generation | None = None

    def show(self, chat: int, question: Question, opening: str, settings: Settings) -> Preview:
        if (model := self._host.model) is None:
            raise UnavailableError(self._host.error or "The prompt can be shown once the model is ready.")
        earlier = self._store.branch(chat)
        composer = self._chats.composer(model, chat, earlier, question.text, settings)
        text = question.text and composer.hooks.modify_input(question.text)
        written = composer.write(
            Question(text, question.attachments) if text or question.attachments else None, opening
        )
        prompt, cached = written.prompt, None
        if isinstance(model, Model):
            prompt = encode_prompt(model.tokenizer, prompt, settings)
            cached = model.cached_tokens(prompt)
        whole, size = prompt_as_text(model, prompt), count_tokens(model, prompt)
        warm = prompt_as_text(model, prompt[:cached]) if cached and isinstance(prompt, list) else ""
        start = commonprefix([whole, warm])
        kept = [message for message in earlier if not message.hidden][written.dropped_messages :]
        files = [*(each for message in kept for each in message.attachments), *question.attachments]
        parts = _parts(model, composer, with_attachments("", files))
        return Preview(
            cached_text=start,
            new_text=whole[len(start) :],
            tokens=size,
            cached_tokens=cached,
            parts=parts | {"Messages": max(size - sum(parts.values()), 0)},
            reply_tokens=written.settings["max_new_tokens"],
            limit=context_limit(model, settings),
            dropped_messages=written.dropped_messages,
            dropped_examples=composer.dropped_examples,
            lore=[entry.label for entry in composer.lore],
            dropped_lore=composer.dropped_lore,
        )

    def read_ahead(self, chat: int, question: Question, settings: Settings) -> Generation | None:
        """Read all that comes before the question's own words. What goes wrong here is reported when it is sent."""
        if not isinstance(model := self._host.model, Model):
            return None
        head = self._store.conversation(chat).head
        try:
            composer = self._chats.composer(model, chat, self._store.path_to(head), question.text, settings)
            endings = (composer.write(Question(letter + question.text, question.attachments)) for letter in "A7")
            prompts: list[Any] = [encode_prompt(model.tokenizer, each.prompt, settings) for each in endings]
        except TokenloomError:
            return None
        tokens: Sequence[int] = commonprefix(prompts)
        if model.decoder_start or model.cached_tokens(tokens) >= len(tokens) - 1:
            return None
        with self._lock:
            if self._writer.writing(chat) or self._store.conversation(chat).head != head:  # it was sent meanwhile
                return None
            self._reading = generate_reply(model, tokens, max_new_tokens=1, temperature=0)
            return self._reading

    def stop_reading(self) -> None:
        """Dropping a generation cancels it. What it has read stays warm."""
        with self._lock:
            self._reading = None


def _parts(model: AnyModel, composer: Composer, files: str) -> dict[str, int]:
    character = composer.scene.character
    texts = {
        "System prompt": [character.system_prompt],
        "Character": [character.description, composer.examples],
        "Persona": [composer.scene.persona],
        "Lore": [entry.content for entry in composer.lore],
        "Notes": [text for _, text in composer.notes],
        "Attachments": [files],
    }
    return {name: sum(count_tokens(model, text) for text in each if text) for name, each in texts.items()}
