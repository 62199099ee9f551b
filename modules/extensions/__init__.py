"""Extensions in text-generation-webui's format: `extensions/NAME/script.py`, in either era's signatures."""

from modules.extensions.extension import Extension, load_extension
from modules.extensions.hooks import Hooks

__all__ = ["Extension", "Hooks", "load_extension"]
