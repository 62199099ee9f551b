"""The algorithms that turn plain text, with no special token in it, into ids."""

import heapq
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Final

import tokenizers
from tokenizers.pre_tokenizers import ByteLevel, Split

from modules.errors import InputError, ModelError
from modules.weights.tokenizers.byte_level import ALPHABET
from modules.weights.tokenizers.pre_tokenizers import PreTokenizer

Encoder = Callable[[str], list[int]]
SPACE: Final = "▁"
"""How SentencePiece writes a space."""


def byte_level_bpe(ids: Mapping[str, int], merges: Sequence[str], family: PreTokenizer) -> Encoder:
    # A byte that has no token is left out only after merging, or its neighbours would merge across it.
    size = len(ids)
    ids = {**ids, **{character: token for token, character in enumerate(ALPHABET.difference(ids), start=size)}}
    pairs = []
    for merge in dict.fromkeys(merges):  # of a repeated merge, llama.cpp takes the first and the library the last
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids:
            raise _bad_merge(merge)
        pairs.append((left, right))
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE(ids, pairs, ignore_merges=family.ignore_merges))
    splits = [Split(tokenizers.Regex(pattern), "isolated") for pattern in family.patterns]
    bpe.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([*splits, ByteLevel(False, use_regex=False)])
    return lambda text: [token for token in bpe.encode_batch_fast([text])[0].ids if token < size]


def sentencepiece_bpe(ids: Mapping[str, int], scores: Sequence[float]) -> Encoder:
    """Return SentencePiece's BPE, which first merges the pair that makes the token of the highest score."""
    return _CharacterBpe(ids, lambda left, right: -scores[ids[left + right]] if left + right in ids else None)


def gemma_bpe(ids: Mapping[str, int], merges: Sequence[str]) -> Encoder:
    """Return Gemma 4's BPE, which merges within lines, and takes a run of line breaks whole if it is a token."""
    for merge in merges:
        if merge.replace(" ", "", 1) not in ids:
            raise _bad_merge(merge)
    ranks = dict(zip(reversed(merges), reversed(range(len(merges))), strict=True))  # the first of repeats counts
    bpe = _CharacterBpe(ids, lambda left, right: ranks.get(f"{left} {right}"))

    def encode(text: str) -> list[int]:
        tokens: list[int] = []
        for run in re.findall(r"\n+|[^\n]+", text):
            tokens += [ids[run]] if run[0] == "\n" and run in ids else bpe(run)
        return tokens

    return encode


class _CharacterBpe:
    """BPE over characters, with byte tokens for the unknown ones. The lowest rank merges first, then the leftmost.

    The `tokenizers` library cannot express equal ranks, and takes seconds to load the merges of such a vocabulary.
    """

    def __init__(self, ids: Mapping[str, int], rank: Callable[[str, str], float | None]) -> None:
        self._ids, self._rank = ids, rank
        # No merge crosses a space unless some token has that character before one. So most words merge alone.
        joiners = {name[at - 1] for name in ids if SPACE in name[1:] for at in range(1, len(name)) if name[at] == SPACE}
        self._word_start = re.compile(f"(?<![{re.escape(''.join({SPACE, *joiners}))}])(?={SPACE})")

    def __call__(self, text: str) -> list[int]:
        words = self._word_start.split(text.replace(" ", SPACE))
        encoded = {word: self._encode_word(word) for word in set(words)}
        return [token for word in words for token in encoded[word]]

    def _encode_word(self, word: str) -> list[int]:
        return [token for symbol in self._merge(word) for token in self._spell(symbol)]

    def _merge(self, word: str) -> Iterable[str]:
        end_of = {start: start + 1 for start in range(len(word))}  # of each symbol
        start_of = {end: start for start, end in end_of.items()}
        pairs: list[tuple[float, int, int, int]] = []

        def offer(start: int, middle: int, end: int) -> None:
            if (rank := self._rank(word[start:middle], word[middle:end])) is not None:
                heapq.heappush(pairs, (rank, start, middle, end))

        for middle in range(1, len(word)):
            offer(middle - 1, middle, middle + 1)
        while pairs:
            _, start, middle, end = heapq.heappop(pairs)
            if end_of.get(start) == middle and end_of.get(middle) == end:  # neither has merged since
                del end_of[middle]
                end_of[start], start_of[end] = end, start
                if start:
                    offer(start_of[start], start, end)
                if end < len(word):
                    offer(start, end, end_of[end])
        return (word[start:end] for start, end in end_of.items())

    def _spell(self, symbol: str) -> list[int]:
        names = [symbol] if symbol in self._ids else [f"<0x{byte:02X}>" for byte in symbol.encode()]
        try:
            return [self._ids[name] for name in names]
        except KeyError:
            raise InputError(f"The model's vocabulary cannot spell {symbol!r}.") from None


def _bad_merge(merge: str) -> ModelError:
    return ModelError(f"its merge {reprlib.repr(merge)} does not join two of its tokens into a third.")
