"""A model that was found on this machine."""

from pathlib import Path
from typing import Literal, NamedTuple

from modules.errors import ModelError

Origin = Literal["folder", "hub", "Ollama", "LM Studio", "llama.cpp"]


class Entry(NamedTuple):
    """A model or an adapter on this machine."""

    name: str
    """The name to load it by."""
    path: Path
    origin: Origin = "folder"
    go_template: Path | None = None
    """The chat template that Ollama keeps beside the weights."""
    problem: ModelError | None = None
    """Why it cannot be loaded, where its files alone do not tell."""

    @property
    def program(self) -> str | None:
        """The other program that the model belongs to, if any."""
        return None if self.origin in ("folder", "hub") else self.origin
