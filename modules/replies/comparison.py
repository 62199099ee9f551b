"""Two presets on one prompt and one seed. They share their noise, so the texts part only where the samplers differ."""

import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from modules.conversation.service import ChatTurn
from modules.core.messages import Chat, Message, Prompt
from modules.core.settings import Settings
from modules.generation.loop import Generation
from modules.model_manager.host import ModelHost
from modules.models.model import Model
from modules.replies.background import BackgroundReply
from modules.text_generation import generate_reply

Write = Callable[[Model, Settings], tuple[Prompt, dict[str, Any]]]


class Comparison:
    def __init__(
        self, host: ModelHost, sides: Sequence[tuple[str, Settings]], write: Write, seed: int, blind: bool
    ) -> None:
        """`write` makes the prompt. A blind comparison has its sides in a random order."""

        def begin(settings: Settings, model: Model) -> Generation:
            prompt, values = write(model, settings)
            values["seed"] = seed
            return generate_reply(model, prompt, **values)

        ordered = secrets.SystemRandom().sample(sides, len(sides)) if blind else sides
        self.is_blind, self.presets = blind, [name for name, _ in ordered]
        self.runs = [BackgroundReply(host, partial(begin, settings)) for _, settings in ordered]

    def cancel(self) -> None:
        for run in self.runs:
            run.cancel()


def own_prompt(model: Model, text: str, as_message: bool, settings: Settings) -> tuple[Prompt, dict[str, Any]]:
    """Return A text to continue, or a user's message in the model's chat template."""
    if not as_message:
        return text, settings.model_dump()
    built = ChatTurn(model, Chat([Message.of("user", text)]), settings).build_prompt()
    return built.prompt, built.settings.model_dump()
