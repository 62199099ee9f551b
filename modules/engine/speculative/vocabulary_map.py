"""The map between a target's vocabulary and a draft model's, which matches tokens on their bytes."""

import codecs
from bisect import bisect_left
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Final

import numpy as np
from numpy.typing import NDArray

from modules.backends.contract import Logits
from modules.engine.sampling.candidates import Candidates
from modules.engine.sampling.row_kernels import scatter_max, sum_exp
from modules.errors import InputError
from modules.filters import Vocabulary
from modules.weights.tokenizers.contract import Tokenizer

_TURN_STARTS: Final = (b"<|im_start|>", b"<|start_header_id|>", b"<start_of_turn>", b"<|start_of_role|>", b"<|turn>")
_AS_TEXT: Final = {b"<|end_header_id|>": b"", b"<|end_of_role|>": b"\n", b"<|im_sep|>": b"\n"}  # they end a role's name
_SPELLINGS_KEPT: Final = 1 << 14

_Ids = NDArray[np.int64]


class _Pieces:
    """One vocabulary's tokens, by their bytes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.controls = tokenizer, tokenizer.specials | tokenizer.ends
        self.control_by_name = {tokenizer.piece(token): token for token in self.controls}
        ordinary: list[int] = [token for token in tokenizer.ids.tolist() if token not in self.controls]
        self.by_bytes = dict(zip(map(tokenizer.piece, ordinary), ordinary, strict=True))
        self.by_bytes.pop(b"", None)
        for byte in range(128):  # a character may also have a byte-fallback token, which models do not write
            if (piece := bytes([byte])) in self.by_bytes:
                written = (token for token in tokenizer.encode(piece.decode()) if tokenizer.piece(token) == piece)
                self.by_bytes[piece] = next(written, self.by_bytes[piece])
        self._longest = max(map(len, self.by_bytes), default=0)
        template = (tokenizer.chat_template or "").encode()
        self.end = min(tokenizer.ends, key=lambda end: (tokenizer.piece(end) not in template, end), default=None)
        """The token that ends a turn."""

    def first_token(self, data: bytes) -> int:
        """Return the longest token that the bytes begin with, or -1."""
        for length in range(min(len(data), self._longest), 0, -1):
            if (token := self.by_bytes.get(data[:length])) is not None:
                return token
        return -1

    def counterpart(self, token: int, other: "_Pieces") -> int | None:
        """Return our control token for one of the other's, if we have one."""
        name = other.tokenizer.piece(token)
        if token == other.end or (token in other.tokenizer.ends and name not in self.control_by_name):
            return self.end
        names = (name, *_TURN_STARTS) if name in _TURN_STARTS else (name,)
        return next((self.control_by_name[each] for each in names if each in self.control_by_name), None)


class VocabularyMap:
    """Spells the target's text in the draft model's tokens, and moves the draft model's logits to the target's ids."""

    def __init__(self, target: Tokenizer, draft: Tokenizer) -> None:
        self.target, self.draft = target, draft
        self._target, self._draft, self._speller = _Pieces(target), _Pieces(draft), Vocabulary(draft)
        self.spell = lru_cache(_SPELLINGS_KEPT)(self._spell)
        self.extensions = lru_cache(_SPELLINGS_KEPT)(self._extensions)
        self.controls: Mapping[int, tuple[int, ...]] = {each: self._control(each) for each in self._target.controls}
        """The draft model's tokens for each of the target's control tokens."""
        mapped = np.full(draft.ids[-1] + 1, -1)
        mapped[list(self._draft.by_bytes.values())] = list(map(self._target.first_token, self._draft.by_bytes))
        for token in self._draft.controls:
            counterpart = self._target.counterpart(token, self._draft)
            mapped[token] = -1 if counterpart is None else counterpart
        self._unmatched = sorted(self._draft.by_bytes.keys() - self._target.by_bytes.keys())
        rests = (self._target.by_bytes.get(piece[at:], -1) for piece in self._unmatched for at in range(1, len(piece)))
        self._ids = np.setdiff1d(np.r_[mapped, np.fromiter(rests, np.int64)], -1)
        """The target's tokens that can be drafted."""
        self._places = self._places_of(mapped)

    def candidates(self, rows: Logits, last: int) -> Candidates:
        """Return the target's next token, from the logits after the draft model's token `last`.

        A token that the target lacks counts for the first token that the target would spell it with. A row from
        before `last` lets that token grow, as in token healing: the text may end in the middle of a longer one.
        """
        logits, merged = rows[-1], np.full(len(self._ids), -np.inf, np.float32)
        scatter_max(merged, self._places, logits)
        if len(rows) > 1:
            longer, places = self.extensions(last)
            peak = logits.max()
            shift = np.float32(peak + np.log(sum_exp(logits, peak)) - rows[-2, last])
            scatter_max(merged, places, rows[-2, longer] + shift)
        return Candidates(merged, self._ids)

    def joined(self, first: int, second: int) -> int | None:
        """Return the target's one token for two of its tokens, if it has one."""
        if first in self.controls or second in self.controls:
            return None
        return self._target.by_bytes.get(self.target.piece(first) + self.target.piece(second))

    def _spell(self, data: bytes) -> tuple[int, ...]:
        """Return the draft model's tokens for some bytes. What its tokenizer cannot encode is matched greedily."""
        tokens, done = [], 0
        with suppress(UnicodeDecodeError, InputError):
            text, whole = codecs.utf_8_decode(data, "strict", False)
            tokens, done = self._speller.spell(text), whole
        while done < len(data):
            token = self._draft.first_token(data[done:])
            tokens += [token] if token >= 0 else []
            done += len(self.draft.piece(token)) if token >= 0 else 1
        return tuple(tokens)

    def _extensions(self, token: int) -> tuple[_Ids, NDArray[np.int32]]:
        """Return the draft model's longer tokens that begin with this one and that the target lacks.

        With them come the places of the target's tokens that would follow.
        """
        start, longer, following = self.draft.piece(token), [], []
        for index in range(bisect_left(self._unmatched, start + b"\0"), len(self._unmatched)):
            piece = self._unmatched[index]
            if not piece.startswith(start) or token in self._draft.controls:
                break
            longer.append(self._draft.by_bytes[piece])
            following.append(self._target.first_token(piece[len(start) :]))
        return np.array(longer, np.int64), self._places_of(np.array(following, np.int64))

    def _control(self, token: int) -> tuple[int, ...]:
        if token in self.target.bos and token not in self.target.ends:
            return ()
        if (counterpart := self._draft.counterpart(token, self._target)) is not None:
            return (counterpart,)
        name = self.target.piece(token)
        return self._spell(_AS_TEXT.get(name, name))

    def _places_of(self, tokens: _Ids) -> NDArray[np.int32]:
        """Return where the target's tokens are among the candidates, or -1."""
        places = np.minimum(self._ids.searchsorted(tokens), len(self._ids) - 1)
        return np.where(self._ids[places] == tokens, places, -1).astype(np.int32)
