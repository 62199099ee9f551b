"""A loaded model: its tokenizer, and the engine that runs it."""

from collections.abc import Sequence
from typing import Any, cast

from modules.core.messages import THINK, Messages, Prompt
from modules.core.settings import Settings
from modules.engine.engine import Engine, Load, States
from modules.errors import InputError
from modules.filters import Vocabulary
from modules.models.model import Loaded
from modules.models.remote.model import RemoteModel


class Model(Loaded):
    def __init__(self, name: str, load: Load, ctx_size: int | None = None, states: States | None = None) -> None:
        self.engine = Engine(load, states)
        super().__init__(name, self.engine.close)
        self.tokenizer, self.description, context_size, self.decoder_start, self.keeps_states = self.engine.facts
        self.context_size = min(filter(None, (ctx_size, context_size)), default=None)
        self.vocabulary = Vocabulary(self.tokenizer)

    def submit(self, jobs: list[Any]) -> None:
        self.engine.submit(jobs)

    def cached_tokens(self, tokens: Sequence[int]) -> int:
        """How many of a prompt's tokens would not have to be read."""
        return self.engine.cached_tokens(tokens)

    def keep_on_disk(self, prompt: Sequence[int]) -> None:
        """Have a recurrent model save its state after the coming reply to this prompt, if it `keeps_states`."""
        self.engine.keep_on_disk(prompt)


AnyModel = Model | RemoteModel


def local(model: AnyModel | None) -> Model:
    if not isinstance(model, Model):
        raise InputError("This needs the model's tokenizer, and a remote model's is on its own server.")
    return model


def decode(model: AnyModel, tokens: Sequence[int]) -> str:
    return b"".join(map(local(model).tokenizer.piece, tokens)).decode(errors="replace")


def hidden_tokens(model: AnyModel, settings: Settings) -> frozenset[int]:
    """Those that add nothing to a reply's text."""
    if not isinstance(model, Model):
        return frozenset()
    return model.tokenizer.ends | (model.tokenizer.specials if settings.skip_special_tokens else frozenset())


def ends_in_thinking(model: AnyModel, prompt: Prompt) -> bool:
    """Whether the prompt ends by opening the model's reasoning, as some chat templates do."""
    if isinstance(prompt, str):
        return prompt[-2 * len(THINK) :].rstrip().endswith(THINK)
    is_readable = isinstance(model, Model) and not isinstance(prompt, Messages)
    return is_readable and ends_in_thinking(model, decode(model, cast(Sequence[int], prompt)[-2 * len(THINK) :]))
