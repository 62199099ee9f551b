"""The tokens of a GGUF file, checked, with the types and the end tokens that llama.cpp gives them."""

import reprlib
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, Final, TypeVar

import numpy as np
from numpy.typing import NDArray

from modules.errors import ModelError

_T = TypeVar("_T")
_PREFIX: Final = "tokenizer.ggml."

# Converters often miss these, so llama.cpp knows them by name.
_END_NAMES: Final = (
    *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<\uff5cend▁of▁sentence\uff5c>"),
    *("<|im_end|>", "<|ifm|im_end|>", "<|end|>", "<end_of_turn>", "<turn|>", "<end_of_utterance>", "[e~["),
    *("<|eot_id|>", "<|eot|>", "<EOT>", "_<EOT>", "[EOT]", "<|eom_id|>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
)
# The tokens of fill-in-the-middle: the keys that give one's id, and its names if none does.
_FIM_PARTS: Final = {
    f"fim_{part[:3]} {part}": (
        f"<|fim_{part}|> <fim-{part}> <fim_{part}> <|code_{part}|> <|{part}|> <\uff5cfim▁{deepseek}\uff5c> "
        f"<{part[:3].upper()}> ▁<{part[:3].upper()}>"
    )
    for part, deepseek in (("prefix", "begin"), ("suffix", "hole"), ("middle", "end"))
}
_FIM_ENDS: Final = {
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
_SENTENCEPIECE_IDS: Final = {"unknown": 0, "bos": 1, "eos": 2}


class TokenType(IntEnum):
    """The values of `tokenizer.ggml.token_type`. A token of any other has no text."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class GgufVocabulary:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self.model = self.value("model", str, "")
        self.names = self.texts("tokens")
        self.ids = self._number_names()
        self.types = self.numbers("token_type", TokenType.NORMAL)
        self.types[[token for token, name in enumerate(self.names) if not name]] = TokenType.UNUSED
        self.ends = self._find_ends()

    def value(self, key: str, kind: type[_T], default: _T) -> _T:
        value = self._metadata.get(_PREFIX + key, default)
        value = value.item() if isinstance(value, np.generic) else value
        if not isinstance(value, kind):
            raise ModelError(f"its {_PREFIX}{key} should be of type {kind.__name__}, not {reprlib.repr(value)}.")
        return value

    def texts(self, key: str) -> list[str]:
        texts = self._metadata.get(_PREFIX + key)
        if not isinstance(texts, list) or not set(map(type, texts)) <= {str}:
            raise ModelError(f"its {_PREFIX}{key} should be a list of strings, not {reprlib.repr(texts)}.")
        try:
            "".join(texts).encode()
        except UnicodeEncodeError:
            raise ModelError(f"its {_PREFIX}{key} has a string that is not UTF-8.") from None
        return texts

    def numbers(self, key: str, default: float) -> NDArray[Any]:
        """Return a number for each token."""
        size = len(self.names)
        numbers = self._metadata.get(_PREFIX + key, np.full(size, default))
        if isinstance(numbers, list) and set(map(type, numbers)) <= {int, float}:
            numbers = np.array(numbers)
        is_array = isinstance(numbers, np.ndarray) and numbers.ndim == 1 and numbers.dtype.kind in "iuf"
        if not is_array or len(numbers) < size or np.isnan(numbers).any():
            raise ModelError(f"its {_PREFIX}{key} should have a number for each of its {size:,} tokens.")
        return np.array(numbers[:size])

    def token(self, role: str, is_needed: bool = False) -> int | None:
        """Return the id of a role such as "bos". Converters write an id outside the vocabulary for none."""
        default = _SENTENCEPIECE_IDS.get(role, -1) if self.model == "llama" else -1
        token = self.value(f"{role}_token_id", int, default)
        if 0 <= token < len(self.names):
            return token
        if is_needed:
            raise ModelError(f"its {_PREFIX}{role}_token_id should be one of its {len(self.names):,} tokens.")
        return None

    def of_type(self, *types: TokenType) -> list[int]:
        return list(np.flatnonzero(np.isin(self.types, types)).tolist())

    def _number_names(self) -> dict[str, int]:
        # An empty token gets llama.cpp's name for it, so that there is a name for each id.
        names = [name or f"[EMPTY_{token}]" for token, name in enumerate(self.names)]
        ids = dict(zip(names, range(len(names)), strict=True))
        if len(ids) < len(names):
            repeated = next(name for token, name in enumerate(names) if ids[name] != token)
            raise ModelError(f"it has the token {reprlib.repr(repeated)} twice.")
        return ids

    def _find_ends(self) -> frozenset[int]:
        """Return the tokens that end a reply. Each that is known by its name becomes a control token."""
        named = {name: self.ids[name] for name in _END_NAMES if name in self.ids}
        self.types[list(named.values())] = TokenType.CONTROL
        for roles, names in _FIM_PARTS.items():
            self._find_fim_token(roles, names)
        ends = {self._find_fim_token(roles, names) for roles, names in _FIM_ENDS.items()}
        ends |= {*named.values(), self.token("eot"), self.token("eom")}
        ends.add(self.token("eos", is_needed=f"{_PREFIX}eos_token_id" in self._metadata))
        if named.keys() & {"<|call|>", "<|calls|>"} and named.keys() & {"<|return|>", "<|flush|>"}:
            ends.discard(named.get("<|end|>"))  # gpt-oss ends its reasoning with it, and goes on
        if "<|tool_response>" in named and "</s>" in named:  # in Gemma 4 it is an HTML tag
            ends.discard(named["</s>"])
            self.types[named["</s>"]] = TokenType.NORMAL
        return frozenset(end for end in ends if end is not None)

    def _find_fim_token(self, roles: str, names: str) -> int | None:
        for role in roles.split():
            if (token := self.token(role)) is not None:
                return token
        token = next((self.ids[name] for name in names.split() if name in self.ids), None)
        if token is not None:
            self.types[token] = TokenType.CONTROL
        return token
