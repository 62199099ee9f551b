"""A transformers tokenizer, seen as a table of bytes."""

import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Any, Final

import numpy as np
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.utils.chat_template_utils import mark_control_tokens

from modules.core.templates.rendering import render_template
from modules.reply_formats.registry import MARKERS

_BYTE_TOKEN: Final = re.compile(r"<0x([0-9A-F]{2})>")
_BYTE_OF: Final = {character: byte for byte, character in bytes_to_unicode().items()}


class TransformersTokenizer:
    def __init__(self, tokenizer: Any, ends: Iterable[int | None] = (), kind: str = "transformers") -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()  # `encode_chat` flips a switch in the tokenizer while it runs
        self._added = tokenizer.added_tokens_decoder
        self._pieces: dict[int, bytes] = {}
        self._control_tokens = lru_cache(maxsize=16)(self._find_control_tokens)
        self._anchor = self.encode("a")
        self._byte_level = self._tokenizer.convert_tokens_to_string(["Ã©"]) == "é"
        self.kind = kind
        self.ends = frozenset(end for end in (*ends, tokenizer.eos_token_id) if end is not None)
        self.ids = np.unique(np.array([*tokenizer.get_vocab().values(), *self.ends], np.int64))
        added_specials = [token for token, added in self._added.items() if added.special]
        specials = {*tokenizer.all_special_ids, *added_specials}
        # Some tokenizers call a reply format's markers special, but a reply cannot be understood with them hidden.
        self.specials = frozenset(token for token in specials if tokenizer.convert_ids_to_tokens(token) not in MARKERS)
        wrapped = tokenizer.encode("a")
        self.bos: Sequence[int] = tuple(takewhile(lambda token: token not in self._anchor, wrapped))
        self.eos: Sequence[int] = tuple(wrapped[len(self.bos) + len(self._anchor) :])
        starts = (tokenizer.bos_token_id, tokenizer.eos_token_id, *self.encode("\n"), 0)
        self.blank: int = next(token for token in starts if token is not None)
        self.chat_template: str | None = tokenizer.get_chat_template() if tokenizer.chat_template else None

    def encode(self, text: str) -> list[int]:
        with self._lock:
            return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def piece(self, token: int) -> bytes:
        if token not in self._pieces:
            self._pieces[token] = self._spell(token)
        return self._pieces[token]

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], chat_template: str | None = None, **options: Any
    ) -> str:
        """Render the tokenizer's chat template, or the given one."""
        source = self._tokenizer.get_chat_template(chat_template, options.get("tools"))
        return render_template(source, messages, **self._tokenizer.special_tokens_map | options)

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], chat_template: str | None = None, **options: Any
    ) -> list[int]:
        """Return the ids of a rendered chat. A control token that someone typed in a message stays plain text."""
        source = self._tokenizer.get_chat_template(chat_template, options.get("tools"))
        messages, options = mark_control_tokens([messages, options], self._control_tokens(source))
        text = self.render_chat(messages, source, **options)
        with self._lock:
            encoded = self._tokenizer(text, add_special_tokens=False, sanitize_control_tokens=True, verbose=False)
        return list(encoded["input_ids"])

    def _find_control_tokens(self, source: str) -> re.Pattern[str]:
        """Return a pattern for the special tokens, and the added ones that a template writes.

        transformers' own search compiles the template, which already runs its constant expressions.
        """
        listed = self._tokenizer.chat_control_tokens
        written = source if listed is None else listed
        added = self._added.values()
        tokens = [each.content for each in added if each.special or (each.content.strip() and each.content in written)]
        return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")

    def _spell(self, token: int) -> bytes:
        name = self._tokenizer.convert_ids_to_tokens(token) or ""
        if token in self.specials:
            return name.encode()
        if self._byte_level:
            if token not in self._added and all(character in _BYTE_OF for character in name):
                return bytes(_BYTE_OF[character] for character in name)
            return name.encode()
        if byte := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        # Decoded alone, a token would lose its leading space.
        return self._decode([*self._anchor, token]).removeprefix(self._decode(self._anchor)).encode()

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
