"""All that it takes to write a reply again, stored beside it with its tokens."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Final, Self

from modules.core.files import json_bytes
from modules.core.messages import Chat, Prompt
from modules.core.openai_messages import chat_from_json, chat_to_json
from modules.errors import InputError
from modules.generation.loop import Generation
from modules.generation.reply import Reply
from modules.models.model import Model
from modules.replies.tokens import ScoredToken, Token, retyped_tokens
from modules.storage.database import Store

PROMPT_PURGED: Final = (
    "This reply's prompt was erased, because it held a message that has been deleted for good. "
    "The reply cannot be replayed or copied as code."
)

_WITHOUT_EFFECT: Final = {"stream", "logprobs", "prompt_logprobs", "n"}


@dataclass(frozen=True)
class Receipt:
    model: str
    revision: str
    description: str
    prompt: str | list[int] | dict[str, Any]
    """After the extensions. A dict holds the fields of Chat."""
    prompt_text: str
    settings: dict[str, Any]
    """Those that are not neutral, and the seed."""
    processors: list[str]
    """The extensions that changed its logits."""
    modifiers: list[str]
    """The extensions that changed its text."""
    thinking: tuple[int, bool] | None
    """The arguments of its ThinkingBudget."""
    text: str = ""
    """Raw, and without what the message began with."""
    is_whole: bool = False
    """Whether the model and the settings alone ended it."""
    completion_tokens: int | None = None
    """How many tokens it has, counted as `max_new_tokens` counts them."""
    is_purged: bool = False
    """Whether its prompt was erased, because it held a message that was deleted for good."""

    @classmethod
    def of(cls, model: Model, generation: Generation, thinking: tuple[int, bool] | None) -> Self:
        prompts, settings, hooks = generation.request
        prompt = prompts[0]
        return cls(
            model.name,
            model.revision,
            model.description,
            chat_to_json(prompt) if isinstance(prompt, Chat) else prompt if isinstance(prompt, str) else list(prompt),
            prompt_as_text(model, prompt),
            settings.model_dump(mode="json", exclude_defaults=True, exclude=_WITHOUT_EFFECT)
            | {"max_new_tokens": settings.max_new_tokens},  # each interface has a default of its own
            [extension.name for extension in hooks.having("logits_processor_modifier")],
            [extension.name for extension in hooks.having("output_modifier")],
            thinking,
        )

    def with_reply(self, reply: Reply) -> Self:
        is_whole = reply.finish_reason in ("stop", "length") and not (self.modifiers and reply.stop_string)
        settings, count = self.settings | {"seed": reply.seed}, reply.completion_tokens - retyped_tokens(reply)
        return replace(self, settings=settings, text=reply.raw_text, is_whole=is_whole, completion_tokens=count)

    def require_prompt(self) -> None:
        if self.is_purged:
            raise InputError(PROMPT_PURGED)

    def prompt_for(self, model: Model) -> Prompt:
        """Return the prompt for a model. Another model gets the text, as token ids mean something else to it."""
        if isinstance(self.prompt, dict):
            return chat_from_json(self.prompt)
        return self.prompt if model.name == self.model else self.prompt_text


def prompt_as_text(model: Model, prompt: Prompt) -> str:
    if isinstance(prompt, Chat):
        return json_bytes(chat_to_json(prompt)["messages"]).decode()
    return prompt if isinstance(prompt, str) else model.decode(prompt)


def save_receipt(store: Store, message: int, receipt: Receipt, tokens: Sequence[Token]) -> None:
    store.query("INSERT OR REPLACE INTO receipts VALUES (?, ?, ?)", message, _pack(vars(receipt)), _pack(tokens))


def purge_prompt(store: Store, message: int) -> None:
    """Erase a receipt's prompt. Its settings and tokens stay."""
    receipt = replace(load_receipt(store, message), prompt="", prompt_text="", is_purged=True)
    store.query("UPDATE receipts SET receipt = ? WHERE message = ?", _pack(vars(receipt)), message)


def load_receipt(store: Store, message: int) -> Receipt:
    select = """SELECT receipt, json_extract(details, '$.completion_tokens')
                FROM receipts JOIN messages ON id = message WHERE message = ?"""
    for packed, count in store.query(select, message):  # an older receipt has its count only in the message
        return Receipt(**{"completion_tokens": count} | json.loads(zlib.decompress(packed)))
    raise InputError("This text has no receipt. Only a reply that a model wrote here has one.")


def load_tokens(store: Store, message: int) -> list[Token]:
    rows = store.query("SELECT tokens FROM receipts WHERE message = ?", message)
    return [
        Token(start, end, ScoredToken(*chosen), [ScoredToken(*each) for each in top])
        for (packed,) in rows
        for start, end, chosen, top in json.loads(zlib.decompress(packed))
    ]


def _pack(value: object) -> bytes:
    return zlib.compress(json.dumps(value).encode(), 1)
