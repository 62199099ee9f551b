"""A transformers tokenizer, seen as a table of bytes."""

import re
import threading
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any, Final

import numpy as np

from modules.weights.tokenizers.byte_level import byte_level_piece
from modules.weights.tokenizers.chat import ChatTokenizer, control_tokens, hideable

_BYTE_TOKEN: Final = re.compile(r"<0x([0-9A-F]{2})>")


class TransformersTokenizer(ChatTokenizer):
    def __init__(self, tokenizer: Any, ends: Iterable[int | None] = (), kind: str = "transformers") -> None:
        own = tokenizer.chat_template or {}
        super().__init__({"default": own} if isinstance(own, str) else own, tokenizer.special_tokens_map)
        self._tokenizer = tokenizer
        self._lock = threading.Lock()  # `encode_chat` flips a switch in the tokenizer while it runs
        self._added = tokenizer.added_tokens_decoder
        self._pieces: dict[int, bytes] = {}
        self._anchor = self.encode("a")
        self._byte_level = self._tokenizer.convert_tokens_to_string(["Ã©"]) == "é"
        self._metaspace = self._tokenizer.convert_tokens_to_string(["a", "▁b", "c", "▁"]) == "a bc "
        self.kind = kind
        self.ends = frozenset(end for end in (*ends, tokenizer.eos_token_id) if end is not None)
        self.ids = np.unique(np.array([*tokenizer.get_vocab().values(), *self.ends], np.int64))
        added_specials = [token for token, added in self._added.items() if added.special]
        specials = {*tokenizer.all_special_ids, *added_specials}
        self.specials = hideable({token: tokenizer.convert_ids_to_tokens(token) for token in specials})
        wrapped = tokenizer.encode("a")
        self.bos: Sequence[int] = tuple(takewhile(lambda token: token not in self._anchor, wrapped))
        self.eos: Sequence[int] = tuple(wrapped[len(self.bos) + len(self._anchor) :])
        starts = (tokenizer.bos_token_id, tokenizer.eos_token_id, *self.encode("\n"), 0)
        self.blank: int = next(token for token in starts if token is not None)

    def encode(self, text: str) -> list[int]:
        with self._lock:
            return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def piece(self, token: int) -> bytes:
        if token not in self._pieces:
            self._pieces[token] = self._spell(token)
        return self._pieces[token]

    def _control_tokens(self, source: str) -> list[str]:
        # transformers' own search compiles the template, which already runs its constant expressions.
        listed = self._tokenizer.chat_control_tokens
        added = {each.content: each.special for each in self._added.values()}
        return control_tokens(added, source if listed is None else listed)

    def _encode_marked(self, text: str) -> list[int]:
        with self._lock:
            encoded = self._tokenizer(text, add_special_tokens=False, sanitize_control_tokens=True, verbose=False)
        return list(encoded["input_ids"])

    def _spell(self, token: int) -> bytes:
        name = self._tokenizer.convert_ids_to_tokens(token) or ""
        if token in self.specials:
            return name.encode()
        if self._byte_level:
            return name.encode() if token in self._added else byte_level_piece(name)
        if byte := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        if self._metaspace and token not in self._added:  # decoding a whole vocabulary would take seconds
            return name.replace("▁", " ").encode()
        # Decoded alone, a token would lose its leading space.
        return self._decode([*self._anchor, token]).removeprefix(self._decode(self._anchor)).encode()

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
