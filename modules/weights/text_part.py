"""The language model within a checkpoint that may also have a vision or audio tower."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Final

_IN_WRAPPER: Final = re.compile(
    r"(?:model\.)?(?:language_model|text_model)\.(?:model\.)?(?P<inner>(?!lm_head\.).+)"
    r"|(?:model\.)?(?:language_model\.)?(?P<outer>(?:lm_head|mtp)\..+)"
)
_NOT_CAUSAL: Final = ("paligemma",)  # wrappers that let a prompt's tokens see each other


def text_config(config: Any) -> Any:
    """Return the config of the language model, or the config itself if that cannot run alone."""
    if config.is_encoder_decoder or config.model_type in _NOT_CAUSAL:
        return config
    return getattr(config, "text_config", None) or config


def canonical_names(is_wrapped: bool, renamed: Mapping[str, str]) -> Callable[[str], str | None]:
    """Return the names that a language model has by itself, with some of their parts `renamed`."""

    def rename(name: str) -> str | None:
        if match := _IN_WRAPPER.fullmatch(name):
            name = match["outer"] or f"model.{match['inner']}"
        elif is_wrapped:
            return None
        for stored, canonical in renamed.items():
            name = name.replace(stored, canonical)
        return name

    return rename
