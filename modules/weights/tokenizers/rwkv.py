"""RWKV's vocabularies. The size of a checkpoint's embedding says which one it uses."""

import ast
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Final

import numpy as np

from modules.errors import InputError, ModelError, describe
from modules.weights.download.hub import fetch_file
from modules.weights.tokenizers.contract import Tokenizer

_PILE_FILE: Final = "20B_tokenizer.json"
_PILE_REPOSITORY: Final = "EleutherAI/gpt-neox-20b"


class GreedyTokenizer:
    """A tokenizer that always takes the longest token that matches the next bytes."""

    bos: Sequence[int] = ()
    eos: Sequence[int] = ()
    specials: frozenset[int] = frozenset()
    chat_template: str | None = None

    def __init__(self, kind: str, pieces: Mapping[int, bytes], ends: frozenset[int]) -> None:
        self.kind = kind
        self.ends = ends
        self.ids = np.array(sorted({*pieces, *ends}), np.int64)
        self._pieces = pieces
        self._tokens = {piece: token for token, piece in pieces.items()}
        lengths: defaultdict[bytes, set[int]] = defaultdict(set)
        for piece in self._tokens:
            lengths[piece[:2]].add(len(piece))
        self._lengths = {start: sorted({*found, 1}, reverse=True) for start, found in lengths.items()}
        self.blank = min(ends) if ends else self._tokens[b"\n"]

    def encode(self, text: str) -> list[int]:
        data, tokens, position = text.encode(), [], 0
        while position < len(data):
            for length in self._lengths.get(data[position : position + 2], (1,)):
                if (token := self._tokens.get(data[position : position + length])) is not None:
                    tokens.append(token)
                    position += length
                    break
            else:
                raise InputError(f"The model's vocabulary cannot spell {text!r}.")
        return tokens

    def piece(self, token: int) -> bytes:
        return self._pieces.get(token, b"")


def rwkv_tokenizer(rows: int, checkpoint: Path) -> Tokenizer:
    if rows == 256:  # id 0 is the NUL byte here, and ends nothing
        return GreedyTokenizer("bytes", {byte: bytes([byte]) for byte in range(256)}, frozenset())
    if rows == 65536:
        return GreedyTokenizer("world", _world_pieces(), frozenset({0}))
    if rows in (50277, 50304):
        return _pile_tokenizer(checkpoint)
    raise ModelError(f"its vocabulary has {rows} tokens, which is not RWKV's World, Pile or byte vocabulary.")


def _world_pieces() -> dict[int, bytes]:
    """Read the World vocabulary's `id literal length` lines. The package's reader evaluates them and takes 300 MB."""
    lines = (files("rwkv") / "rwkv_vocab_v20230424.txt").read_text(encoding="utf-8").strip().split("\n")
    pieces = {}
    for line in lines:
        token, _, rest = line.partition(" ")
        literal = rest.rpartition(" ")[0]
        piece = ast.literal_eval(literal) if "\\" in literal or literal[0] == "b" else literal[1:-1]
        pieces[int(token)] = piece if isinstance(piece, bytes) else piece.encode()
    return pieces


def _pile_tokenizer(checkpoint: Path) -> Tokenizer:
    from transformers import PreTrainedTokenizerFast

    from modules.weights.tokenizers.hugging_face import TransformersTokenizer

    path = checkpoint.with_name(_PILE_FILE)
    if not path.is_file():
        try:
            path = fetch_file(_PILE_REPOSITORY, "tokenizer.json")
        except ModelError as error:
            raise ModelError(f"it needs {_PILE_FILE} beside it, and the download failed: {describe(error)}") from error
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(path), eos_token="<|endoftext|>")
    return TransformersTokenizer(tokenizer, kind="pile")
