"""All that it takes to write a reply again, stored beside it with its tokens."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Final, Self

from modules.errors import InputError
from modules.files import json_bytes
from modules.loom.tokens import Choice, Token
from modules.messages import Messages, Prompt
from modules.model import AnyModel, decode
from modules.reply import Reply
from modules.store import Store
from modules.text_generation import Generation

_WITHOUT_EFFECT: Final = {"stream", "logprobs", "prompt_logprobs", "n"}


@dataclass(frozen=True)
class Receipt:
    model: str
    revision: str
    description: str
    prompt: str | list[int] | dict[str, Any]
    """After the extensions. A dict holds the fields of Messages."""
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

    @classmethod
    def of(cls, model: AnyModel, generation: Generation, thinking: tuple[int, bool] | None) -> Self:
        prompts, settings, hooks = generation.request
        prompt = prompts[0]
        return cls(
            model.name,
            model.revision,
            model.description,
            asdict(prompt) if isinstance(prompt, Messages) else prompt if isinstance(prompt, str) else list(prompt),
            prompt_as_text(model, prompt),
            settings.model_dump(mode="json", exclude_defaults=True, exclude=_WITHOUT_EFFECT)
            | {"max_new_tokens": settings.max_new_tokens},  # each interface has a default of its own
            [extension.name for extension in hooks.having("logits_processor_modifier")],
            [extension.name for extension in hooks.having("output_modifier")],
            thinking,
        )

    def with_reply(self, reply: Reply) -> Self:
        is_whole = reply.finish_reason in ("stop", "length") and not (self.modifiers and reply.stop_string)
        return replace(self, settings=self.settings | {"seed": reply.seed}, text=reply.raw_text, is_whole=is_whole)

    def prompt_for(self, model: AnyModel) -> Prompt:
        """Token ids mean something else to another model."""
        if isinstance(self.prompt, dict):
            return Messages(**self.prompt)
        return self.prompt if model.name == self.model else self.prompt_text


def prompt_as_text(model: AnyModel, prompt: Prompt) -> str:
    if isinstance(prompt, Messages):
        return json_bytes(prompt.messages).decode()
    return prompt if isinstance(prompt, str) else decode(model, prompt)


def save_receipt(store: Store, message: int, receipt: Receipt, tokens: Sequence[Token]) -> None:
    packed = (zlib.compress(json.dumps(value).encode(), 1) for value in (vars(receipt), tokens))
    store.query("INSERT OR REPLACE INTO receipts VALUES (?, ?, ?)", message, *packed)


def load_receipt(store: Store, message: int) -> Receipt:
    for (packed,) in store.query("SELECT receipt FROM receipts WHERE message = ?", message):
        return Receipt(**json.loads(zlib.decompress(packed)))
    raise InputError("This text has no receipt. Only a reply that a model wrote here has one.")


def load_tokens(store: Store, message: int) -> list[Token]:
    rows = store.query("SELECT tokens FROM receipts WHERE message = ?", message)
    return [
        Token(start, end, Choice(*chosen), [Choice(*each) for each in top])
        for (packed,) in rows
        for start, end, chosen, top in json.loads(zlib.decompress(packed))
    ]
