"""Run language models on your own machine. docs/python.md describes these names."""

from modules.errors import (
    BusyError,
    ContextError,
    ExtensionError,
    FilterError,
    InputError,
    ModelError,
    TokenloomError,
    UnavailableError,
)
from modules.filters import Filter
from modules.loader import load_model
from modules.presets import load_preset
from modules.text_generation import generate_reply

__all__ = [
    "BusyError",
    "ContextError",
    "ExtensionError",
    "Filter",
    "FilterError",
    "InputError",
    "ModelError",
    "TokenloomError",
    "UnavailableError",
    "generate_reply",
    "load_model",
    "load_preset",
]
