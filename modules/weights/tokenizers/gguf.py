"""The tokenizer in a GGUF file's metadata. It gives the ids that llama.cpp gives."""

import re
import reprlib
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, Final

import numpy as np

from modules.errors import ModelError
from modules.weights.tokenizers.added_tokens import AddedTokens, Fragment
from modules.weights.tokenizers.byte_level import byte_level_piece
from modules.weights.tokenizers.chat import ChatTokenizer, control_tokens, hideable, split_marked
from modules.weights.tokenizers.contract import Tokenizer
from modules.weights.tokenizers.encoders import SPACE, Encoder, byte_level_bpe, gemma_bpe, sentencepiece_bpe
from modules.weights.tokenizers.gguf_vocabulary import GgufVocabulary, TokenType
from modules.weights.tokenizers.pre_tokenizers import PRE_TOKENIZERS
from modules.weights.tokenizers.rwkv import GreedyTokenizer

_TEMPLATE_KEY: Final = re.compile(r"tokenizer\.chat_template(?:\.(.+))?")
_BYTE_TOKEN: Final = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_TEMPLATE_VARIABLES: Final = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def unsupported_reason(metadata: Mapping[str, Any]) -> str | None:
    """Return why we cannot give llama.cpp's ids for this file, or None if we can."""
    model, pre = (str(metadata.get(f"tokenizer.ggml.{key}", "")) for key in ("model", "pre"))
    if not model:
        return "it has no tokenizer"
    if model == "rwkv":
        return None
    if model not in ("llama", "gpt2", "gemma4"):
        return f"its kind of tokenizer, {reprlib.repr(model)}, is not supported"
    if model == "gpt2" and pre in ("", "default"):
        return "it does not name its pre-tokenizer"
    if model == "gpt2" and pre not in PRE_TOKENIZERS:
        return f"its pre-tokenizer, {reprlib.repr(pre)}, is not supported"
    if model != "llama" and str(metadata.get("tokenizer.ggml.metaspace.prepend_scheme", "never")) != "never":
        return "its tokenizer's metaspace.prepend_scheme is not supported"
    return None


def load_gguf_tokenizer(metadata: Mapping[str, Any]) -> Tokenizer:
    """Return the file's tokenizer. A ModelError's message continues a sentence that names the file."""
    if reason := unsupported_reason(metadata):
        raise ModelError(f"{reason}.")
    if metadata["tokenizer.ggml.model"] == "rwkv":
        return _world_tokenizer(GgufVocabulary(metadata))
    return GgufTokenizer(GgufVocabulary(metadata), _chat_templates(metadata), str(metadata.get("general.name", "")))


def _world_tokenizer(vocabulary: GgufVocabulary) -> Tokenizer:
    """Return RWKV's tokenizer. The file spells each token as the inside of a Python bytes literal."""
    escaped = {token: vocabulary.names[token].encode() for token in vocabulary.of_type(TokenType.NORMAL)}
    pieces = {token: name.decode("unicode_escape").encode("latin-1") for token, name in escaped.items()}
    if len({piece for piece in pieces.values() if len(piece) == 1}) < 256:
        raise ModelError("its vocabulary lacks a token for some byte.")
    return GreedyTokenizer("world", pieces, frozenset({0}))


class GgufTokenizer(ChatTokenizer):
    kind = "gguf"

    def __init__(self, vocabulary: GgufVocabulary, templates: Mapping[str, str], model_name: str) -> None:
        self._names = names = vocabulary.names
        roles = {variable: vocabulary.token(role) for variable, role in _TEMPLATE_VARIABLES.items()}
        super().__init__(templates, {key: names[token] for key, token in roles.items() if token is not None})
        self._types: list[int] = vocabulary.types.tolist()
        self._is_byte_level = vocabulary.model == "gpt2"
        self._encode_plain, adds_bos = _encoder(vocabulary)
        self._prefix = " " if vocabulary.model == "llama" and vocabulary.value("add_space_prefix", bool, True) else ""
        if not all(_BYTE_TOKEN.fullmatch(names[token]) for token in vocabulary.of_type(TokenType.BYTE)):
            raise ModelError("one of its byte tokens is not written like <0x0A>.")

        controls = {token: names[token] for token in vocabulary.of_type(TokenType.CONTROL, TokenType.UNKNOWN)}
        self._added = {names[token]: token for token in (*controls, *vocabulary.of_type(TokenType.USER_DEFINED))}
        self._is_control = {name: token in controls for name, token in self._added.items()}
        self._splitter = AddedTokens(self._added, _right_stripping(self._added, model_name))

        self.ends, self.specials = vocabulary.ends, hideable(controls)
        with_text = vocabulary.of_type(*set(TokenType) - {TokenType.UNUSED})
        if not with_text:
            raise ModelError("its vocabulary has no token with text.")
        self.ids = np.union1d(with_text, list(self.ends)).astype(np.int64)
        self.bos = _added_to_prompts(vocabulary, "bos", adds_bos)
        self.eos = _added_to_prompts(vocabulary, "eos", vocabulary.value("add_eos_token", bool, False))
        starts = (roles["bos_token"], roles["eos_token"], vocabulary.ids.get("Ċ"), with_text[0])  # Ċ is a line break
        self.blank: int = next(token for token in starts if token is not None)

    def encode(self, text: str) -> list[int]:
        return self._encode_fragments(self._splitter.split(text))

    def piece(self, token: int) -> bytes:
        match self._types[token] if 0 <= token < len(self._types) else None:
            case TokenType.NORMAL:
                name = self._names[token]
                return byte_level_piece(name) if self._is_byte_level else name.replace(SPACE, " ").encode()
            case TokenType.BYTE:
                return bytes.fromhex(self._names[token][3:5])
            case TokenType.CONTROL | TokenType.UNKNOWN | TokenType.USER_DEFINED:
                return self._names[token].encode()
        return b""

    def _control_tokens(self, source: str) -> list[str]:
        return control_tokens(self._is_control, source)

    def _encode_marked(self, text: str) -> list[int]:
        parts = split_marked(text)
        fragments: list[Fragment] = []
        for index, part in enumerate(parts):
            fragments += [part] if index % 2 else self._splitter.split(part)
        return self._encode_fragments(fragments, {self._added.get(name) for name in parts[1::2]})

    def _encode_fragments(self, fragments: Iterable[Fragment], typed: Container[int | None] = ()) -> list[int]:
        """Return the ids of added tokens and the text between them, in which none of `typed` may appear."""
        tokens: list[int] = []
        for kind, run in groupby(fragments, type):
            if kind is int:
                tokens += map(int, run)
            elif text := "".join(map(str, run)):
                for token in self._encode_plain(self._prefix + text):  # merging alone can make a control token
                    tokens += self._spell_out(token) if token in typed else (token,)
        return tokens

    def _spell_out(self, token: int) -> list[int]:
        return [each for character in self._names[token] for each in self._encode_plain(character)]


def _encoder(vocabulary: GgufVocabulary) -> tuple[Encoder, bool]:
    """Return the encoder of plain text, and whether a prompt begins with BOS."""
    if vocabulary.model == "gemma4":  # early files wrongly say that it needs no BOS
        return gemma_bpe(vocabulary.ids, vocabulary.texts("merges")), True
    if vocabulary.model == "llama":
        scores = vocabulary.numbers("scores", 0).tolist()
        return sentencepiece_bpe(vocabulary.ids, scores), vocabulary.value("add_bos_token", bool, True)
    family = PRE_TOKENIZERS[vocabulary.value("pre", str, "")]
    encoder = byte_level_bpe(vocabulary.ids, vocabulary.texts("merges"), family)
    return encoder, vocabulary.value("add_bos_token", bool, family.adds_bos)


def _added_to_prompts(vocabulary: GgufVocabulary, role: str, is_added: bool) -> Sequence[int]:
    token = vocabulary.token(role, is_needed=is_added)
    return (token,) if is_added and token is not None else ()


def _right_stripping(added: Iterable[str], model_name: str) -> set[str]:
    """Return the tokens that swallow the whitespace after them. No key says so, and llama.cpp goes by the name."""
    is_phi_3 = re.search("phi-?3", model_name.lower())
    return set(added) - {"<unk>", "<s>", "<|endoftext|>"} if is_phi_3 else set()


def _chat_templates(metadata: Mapping[str, Any]) -> dict[str, str]:
    templates = {}
    for key in filter(None, map(_TEMPLATE_KEY.fullmatch, metadata)):
        source = metadata[key[0]]
        if not isinstance(source, str):
            raise ModelError(f"its {key[0][:80]} should be text, not {reprlib.repr(source)}.")
        if "{" in source:  # some files have only the name of a format that is built into llama.cpp
            templates[key[1] or "default"] = source
    return templates
