"""The prompt for a message that is still being typed: to show it, and to have the model read it early."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from modules.chat.chats import Chats
from modules.conversation.service import ChatTurn
from modules.core.messages import Attachment, Message
from modules.core.settings import Settings
from modules.errors import TokenloomError, UnavailableError
from modules.generation.loop import Generation
from modules.model_manager.host import ModelHost
from modules.models.context_window import context_limit, encode_prompt
from modules.models.model import Model
from modules.replies.receipts import prompt_as_text
from modules.replies.writer import Writer
from modules.storage.database import Store
from modules.text_generation import generate_reply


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

    def show(self, chat: int, question: Message, opening: str, settings: Settings) -> Preview:
        if (model := self._host.model) is None:
            raise UnavailableError(self._host.error or "The prompt can be shown once the model is ready.")
        earlier = self._store.branch(chat)
        turn = self._chats.turn(model, chat, earlier, settings, question if question.prompt_text else None, opening)
        if question.text:
            turn.ask(turn.hooks.modify_input(question.text))
        built = turn.build_prompt()
        prompt, cached = built.prompt, None
        if model.vocabulary:
            prompt = encode_prompt(model.vocabulary.tokenizer, prompt, settings)
            cached = model.cached_tokens(prompt)
        whole, size = prompt_as_text(model, prompt), model.count_tokens(prompt)
        start = commonprefix([whole, model.decode(prompt[:cached]) if cached and isinstance(prompt, list) else ""])
        kept = [message for message in earlier if not message.hidden][built.dropped_messages :]
        parts = _parts(
            model, turn, [*(each for message in kept for each in message.attachments), *question.attachments]
        )
        return Preview(
            cached_text=start,
            new_text=whole[len(start) :],
            tokens=size,
            cached_tokens=cached,
            parts=parts | {"Messages": max(size - sum(parts.values()), 0)},
            reply_tokens=built.settings.max_new_tokens,
            limit=context_limit(model, settings),
            dropped_messages=built.dropped_messages,
            dropped_examples=turn.dropped_examples,
            lore=[entry.label for entry in turn.lore],
            dropped_lore=turn.dropped_lore,
        )

    def read_ahead(self, chat: int, question: Message, settings: Settings) -> Generation | None:
        """Prefill all that comes before the question's own words. What goes wrong is reported when it is sent."""
        if not ((model := self._host.model) and model.capabilities.prefix_cache):
            return None
        head, prompts = self._store.conversation(chat).head, list[Any]()
        try:
            turn = self._chats.turn(model, chat, self._store.path_to(head), settings, question)
            for letter in "A7":  # the prompts part where the question begins
                turn.ask(letter + question.text)
                prompts.append(
                    encode_prompt(model.require_vocabulary().tokenizer, turn.build_prompt().prompt, settings)
                )
        except TokenloomError:
            return None
        tokens: Sequence[int] = commonprefix(prompts)
        if model.cached_tokens(tokens) >= len(tokens) - 1:
            return None
        with self._lock:
            if self._writer.writing(chat) or self._store.conversation(chat).head != head:  # it was sent meanwhile
                return None
            self._reading = generate_reply(model, tokens, max_new_tokens=1, temperature=0)
            return self._reading

    def stop_reading(self) -> None:
        """Cancel the prefill, by dropping its generation. What it has computed stays in the prefix cache."""
        with self._lock:
            self._reading = None


def _parts(model: Model, turn: ChatTurn, files: Sequence[Attachment]) -> dict[str, int]:
    context, character = turn.context, turn.context.character
    texts = {
        "System prompt": [character.system_prompt],
        "Character": [character.description, "" if turn.dropped_examples else character.examples],
        "Persona": [context.persona],
        "Lore": [entry.content for entry in turn.lore],
        "Notes": [text for _, text in context.notes],
        "Attachments": [Message("user", tuple(files)).prompt_text],
    }
    return {name: sum(model.count_text(text) for text in each if text) for name, each in texts.items()}
