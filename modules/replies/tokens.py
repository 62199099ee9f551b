"""A reply's tokens, each with its place in the stored text and what the model might have written there."""

import codecs
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Final, Literal, NamedTuple

from modules.engine.logprobs import TokenLogprob
from modules.errors import InputError
from modules.generation.reply import Reply
from modules.models.model import Model

_ALTERNATIVES: Final = 10
_SLACK: Final = 10  # characters without a token, such as the tags around a remote model's thinking


class ScoredToken(NamedTuple):
    id: int
    text: str
    logprob: float
    kind: Literal["text", "end", "bytes"]
    """`bytes` is a part of a character, and cannot stand in a text."""


class Token(NamedTuple):
    start: int
    end: int
    """The same as `start` for the token that ended the reply."""
    chosen: ScoredToken
    top: Sequence[ScoredToken]

    def moved(self, distance: int) -> "Token":
        return self._replace(start=self.start + distance, end=self.end + distance)


class Fork(NamedTuple):
    """Where a new version leaves a reply."""

    start: int
    lead: str
    """What it has in that place."""
    tokens: list[Token]
    """The reply's up to there, and then the one that was picked."""
    is_over: bool


def alternatives_for(model: Model) -> int | None:
    return _ALTERNATIVES if model.capabilities.logprobs else None


def place_tokens(reply: Reply, ends: Set[int]) -> Iterator[Token]:
    """Place a reply's tokens in its raw text. A stop may have cut the last one short, or hidden several."""
    text, position, typed = reply.raw_text, 0, reply.healed.encode()
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    for entry in reply.logprobs:
        if typed and typed.startswith(entry.piece):
            typed = typed.removeprefix(entry.piece)
            continue
        possible = (each for each in entry.top if not typed or (each.piece.startswith(typed) and each.piece != typed))
        begun = decoder.getstate()[0]
        chosen, *top = (_choice(each, typed, begun, ends) for each in (entry, *possible))
        piece, typed = decoder.decode(entry.piece.removeprefix(typed)), b""
        if position == len(text):
            if reply.finish_reason == "stop":
                yield Token(position, position, chosen, top)
            return
        start = position if piece.startswith(text[position:]) else text.find(piece, position, position + len(piece))
        if start < 0 and position == 0:  # some tokenizers begin a text with a space that is not shown
            start = text.find(piece := piece.lstrip(" "), 0, len(piece) + _SLACK)
        elif start < 0 and chosen.kind == "text":
            start = text.find(piece, position, position + len(piece) + _SLACK)
        if piece and start >= 0:
            position = min(start + len(piece), len(text))
            yield Token(start, position, chosen, top)


def retyped_tokens(reply: Reply) -> int:
    """Count the tokens that healing took from the prompt, and the model wrote again as they were."""
    typed, count = reply.healed.encode(), 0
    for entry in reply.logprobs:
        if not typed or not typed.startswith(entry.piece):
            break
        typed, count = typed.removeprefix(entry.piece), count + 1
    return count


def within(tokens: Iterable[Token], start: int, end: int) -> list[Token]:
    """Return the tokens of a part of the text, placed in that part."""

    def held(place: int) -> int:
        return min(max(place, start), end) - start

    kept = (token for token in tokens if token.start == token.end or held(token.start) < held(token.end))
    return [token._replace(start=held(token.start), end=held(token.end)) for token in kept]


def token_at(tokens: Sequence[Token], index: int) -> Token:
    if not 0 <= index < len(tokens):
        raise InputError("That token is no longer there. Pick it again.")
    return tokens[index]


def fork(tokens: Sequence[Token], index: int, rank: int | None) -> Fork:
    """Take a token's alternative of that rank. With None, the model chooses anew."""
    token = token_at(tokens, index)
    if rank is None:
        return Fork(token.start, "", list(tokens[:index]), is_over=False)
    if not 0 <= rank < len(token.top) or (choice := token.top[rank]).kind == "bytes":
        raise InputError("That alternative is only a part of a character, and cannot be picked.")
    lead = choice.text * (choice.kind == "text")
    picked = Token(token.start, token.start + len(lead), choice, token.top)
    return Fork(token.start, lead, [*tokens[:index], picked], is_over=choice.kind == "end")


def _choice(entry: TokenLogprob, typed: bytes, begun: bytes, ends: Set[int]) -> ScoredToken:
    """Convert a log-probability entry. `begun` is what earlier tokens wrote of the character that this one is in."""
    piece = begun + entry.piece.removeprefix(typed)
    try:
        return ScoredToken(entry.id, piece.decode(), entry.logprob, "end" if entry.id in ends or not piece else "text")
    except UnicodeError:
        return ScoredToken(entry.id, piece.decode(errors="backslashreplace"), entry.logprob, "bytes")
