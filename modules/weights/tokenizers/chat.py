"""The part of a tokenizer that renders and encodes chats."""

import re
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Final

from modules.core.templates.rendering import render_template
from modules.errors import InputError
from modules.reply_formats.registry import MARKERS

# A control token that someone typed stands between these. transformers' `sanitize_control_tokens` reads them too.
_OPEN, _CLOSE = "\U000f0000", "\U000f0001"
_MARKED: Final = re.compile(f"{_OPEN}([^{_OPEN}{_CLOSE}]*){_CLOSE}|[{_OPEN}{_CLOSE}]")


class ChatTokenizer(ABC):
    """A tokenizer that has control tokens, and may have chat templates."""

    def __init__(self, templates: Mapping[str, str], variables: Mapping[str, Any]) -> None:
        """`templates` are by name, such as "default" and "tool_use". Each gets the `variables`, such as `bos_token`."""
        self.chat_template = templates.get("default") or templates.get("tool_use")
        self._templates, self._variables = templates, dict(variables)
        self._control_pattern = lru_cache(maxsize=16)(self._compile_control_pattern)

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], chat_template: str | None = None, **options: Any
    ) -> str:
        """Render the tokenizer's chat template, or the given one."""
        return render_template(self._source(chat_template, options), messages, **self._variables | options)

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], chat_template: str | None = None, **options: Any
    ) -> list[int]:
        """Return the ids of a rendered chat. A control token that someone typed in a message stays plain text."""
        source = self._source(chat_template, options)
        messages, options = _mark([messages, options], self._control_pattern(source))
        return self._encode_marked(self.render_chat(messages, source, **options))

    @abstractmethod
    def _control_tokens(self, source: str) -> Iterable[str]:
        """Return the tokens that only this template may write."""

    @abstractmethod
    def _encode_marked(self, text: str) -> list[int]:
        """Encode what the template rendered, with the marked tokens as plain text."""

    def _source(self, chosen: str | None, options: Mapping[str, Any]) -> str:
        if chosen is not None:
            return self._templates.get(chosen, chosen)
        if options.get("tools") is not None and "tool_use" in self._templates:
            return self._templates["tool_use"]
        if self.chat_template is None:
            raise InputError("The model has no chat template.")
        return self.chat_template

    def _compile_control_pattern(self, source: str) -> re.Pattern[str]:
        longest_first = sorted(self._control_tokens(source), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def control_tokens(added: Mapping[str, bool], written: Container[str]) -> list[str]:
    """Return the special tokens, and the other added ones that a template writes. `added` says which are special."""
    return [name for name, is_special in added.items() if is_special or (name.strip() and name in written)]


def hideable(specials: Mapping[int, str]) -> frozenset[int]:
    """Return the special tokens but for a reply format's markers, without which a reply cannot be understood."""
    return frozenset(token for token, name in specials.items() if name not in MARKERS)


def split_marked(text: str) -> list[str]:
    """Return a rendered chat in parts, with the typed control tokens at the odd places.

    A template's string methods can leave a mark alone. It still parts the text, so that no token forms across it.
    """
    return [part or "" for part in _MARKED.split(text)]


def _mark(value: Any, pattern: re.Pattern[str]) -> Any:
    match value:
        case str():  # typed marks are dropped, or they could forge a marked token
            return pattern.sub(rf"{_OPEN}\g<0>{_CLOSE}", value.replace(_OPEN, "").replace(_CLOSE, ""))
        case dict():
            return {key: _mark(each, pattern) for key, each in value.items()}
        case list() | tuple():
            return [_mark(each, pattern) for each in value]
    return value
